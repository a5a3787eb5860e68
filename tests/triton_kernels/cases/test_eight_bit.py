# ruff: noqa: F401
from cpu_cases.conftest import restrided
from cpu_cases.test_eight_bit import (
    test_a_bad_value_spoils_its_own_row_only,
    test_a_row_gives_up_its_share_of_the_direction,
    test_any_strides,
    test_balance_evens_out_channels,
    test_float8_rounds_as_ml_dtypes_does,
    test_products_have_outliers_smoothed_away,
    test_quantise_rounds_the_rotated_rows,
    test_sums,
    test_what_the_rows_have_in_common_is_not_rounded,
)
