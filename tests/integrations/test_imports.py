"""The frameworks are optional."""

import subprocess
import sys

from halfwise import integrations

WITHOUT = """
import sys
import halfwise as hw

integrations = hw.integrations
packages = "accelerate", "lightning", "transformers"
assert not any(package in sys.modules for package in packages)
sys.modules.update(dict.fromkeys(packages))
for name in integrations.__all__:
    try:
        getattr(integrations, name)
    except ModuleNotFoundError as error:
        print(error)
"""


def test_public_names():
    assert integrations.__all__ == ["LightningPrecision", "prepare_accelerator", "prepare_trainer"]
    assert all(getattr(integrations, name).__doc__ for name in integrations.__all__)
    assert not hasattr(integrations, "Trainer")


def test_a_missing_framework_names_its_extra():
    done = subprocess.run([sys.executable, "-c", WITHOUT], capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "LightningPrecision needs lightning. Run: pip install 'halfwise[lightning]'",
        "prepare_accelerator needs accelerate. Run: pip install 'halfwise[transformers]'",
        "prepare_trainer needs transformers. Run: pip install 'halfwise[transformers]'",
    ], done.stderr
