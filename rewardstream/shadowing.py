"""Our other packages have generic names. This tells when a user's own hides one of them."""

import importlib.util
from pathlib import Path


def check_not_shadowed(*packages: str) -> None:
    for package in packages:
        spec = importlib.util.find_spec(package)
        ours = Path(__file__).parent.with_name(package) / "__init__.py"
        if spec is not None and spec.origin is not None and Path(spec.origin).resolve() != ours.resolve():
            raise ImportError(
                f"{spec.origin} hides rewardstream's own package {package!r}. Rename it, or keep its folder off "
                "Python's path (unset PYTHONPATH, or start Python with -P)"
            )
