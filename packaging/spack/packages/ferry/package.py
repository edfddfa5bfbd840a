from pathlib import Path

from spack.package import Executable, Prefix, Spec, depends_on, requires, version

try:
    from spack_repo.builtin.build_systems.generic import Package
except ImportError:
    # Before Spack 1.0.
    from spack.package import Package


class Ferry(Package):  # type: ignore[misc]
    """Makes a stock Open MPI GPU-aware, with no rebuild."""

    # The checkout that this file is in, until a release is published.
    git = Path(__file__).resolve().parents[4].as_uri()

    version("main", branch="main")

    requires("platform=linux")
    depends_on("c", type="build")
    depends_on("rust@1.94:", type="build")
    depends_on("openmpi@5:6", type="run")

    def install(self, spec: Spec, prefix: Prefix) -> None:
        Executable("scripts/package")("--prefix", prefix)
