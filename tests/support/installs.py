"""Each install gets an environment that borrows only this one's dependencies, and runs outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig

from tests.support.needs import ROOT
from tests.support.runs import command


def installed(kind, tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "dist", "[0-9][0-9][0-9][0-9]")
    )
    if kind == "wheel":
        command("build", "--quiet", "--wheel", "--out-dir", tmp_path / "dist", source, program="uv")
        [package] = (tmp_path / "dist").glob("*.whl")
    else:
        for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test"):
            subprocess.run(["git", *words.split()], cwd=source, check=True)
        package = f"git+{source.as_uri()}"
    environment = tmp_path / "environment"
    command("venv", "--quiet", "--python", sys.executable, environment, program="uv")
    command("pip", "install", "--quiet", "--no-deps", "--python", environment / "bin/python", package, program="uv")
    shutil.rmtree(source)
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    where = command("-c", "import flows; print(flows.__file__)", program=environment / "bin/python", cwd=tmp_path)
    assert where.stdout.startswith(str(packages))
    return environment / "bin/mcts-dpo"
