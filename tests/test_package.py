import subprocess
import sys

import martingale_trl


def test_measuring_loads_no_torch():
    code = "from martingale_trl import martingale_score, parse_probability; import sys; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_every_public_name_resolves():
    assert [name for name in martingale_trl.__all__ if not hasattr(martingale_trl, name)] == []
