"""Builds ferry for the wheel. Zig links against the symbols of glibc 2.28, whatever the system has."""

import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

GLIBC = "2.28"


class Hook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not shutil.which("cargo"):
            raise SystemExit("building ferry needs Rust. Install it with rustup, or install a built wheel")
        machine, profile = platform.machine(), os.environ.get("FERRY_WHEEL_PROFILE", "release")
        target = f"{machine}-unknown-linux-gnu"
        command = ["cargo", "zigbuild", "--locked", "--workspace", f"--profile={profile}", f"--target={target}.{GLIBC}"]
        without_lines = {f"CARGO_PROFILE_{profile.upper()}_DEBUG": "false"}
        subprocess.run(command, cwd=self.root, env=os.environ | without_lines, check=True)

        folder = Path(self.root, os.environ.get("CARGO_TARGET_DIR", "target"), target)
        built = folder / ("debug" if profile == "dev" else profile)
        build_data["shared_scripts"][str(built / "ferry")] = "ferry"
        build_data["shared_data"][str(built / "libferry.so")] = "lib/libferry.so"
        build_data.update(pure_python=False, tag=f"py3-none-manylinux_{GLIBC.replace('.', '_')}_{machine}")
