import site
import subprocess
import sys

from tests.support.parts import ROOT


def install_wheel(folder):
    """Build the wheel, install it into a new environment there, and return the path of its `rewardstream`."""

    def check(*command):
        subprocess.run(command, check=True, cwd=folder)

    check(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    check(sys.executable, "-m", "venv", "venv")
    check("venv/bin/pip", "install", "--no-deps", *folder.glob("dist/*.whl"))
    # The dependencies are borrowed. A folder that is listed like this does not bring its editable installs along.
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return str(folder / "venv/bin/rewardstream")
