import pytest
from ranks import Pool


def _pool(size):
    @pytest.fixture(scope="session")
    def pool(tmp_path_factory):
        ranks = Pool(size, tmp_path_factory.mktemp("ranks"))
        yield ranks
        ranks.close()

    return pool


two, three = _pool(2), _pool(3)
