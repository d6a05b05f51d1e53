import subprocess
import sys

import pytest

SCRIPT = """
import sys, arviz_base, numpy as np, scipy.special
from vbrefine.workflow.lazy_jax import cache_array_type_checks
lazy_module = sys.modules["jax"]
if sys.argv[1] == "True":
    cache_array_type_checks()
scipy.special.logsumexp(np.ones(5))
print("jaxlib" in sys.modules, sys.modules["jax"] is lazy_module)
"""


@pytest.mark.parametrize("is_cached", [True, False])
def test_logsumexp_imports_jax_only_without_cached_checks(is_cached):
    completed = subprocess.run([sys.executable, "-c", SCRIPT, str(is_cached)], capture_output=True, text=True)
    assert completed.stdout.split() == [str(not is_cached), "True"], completed.stderr
