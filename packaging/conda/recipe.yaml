# rattler-build build --recipe packaging/conda
package:
  name: ferry-mpi
  version: 0.1.0

source:
  path: ../..

build:
  # The command carries a copy of its libraries, which must stay as they are.
  dynamic_linking:
    binary_relocation: false
  script:
    - scripts/package --prefix "$PREFIX"
    - cp -r python/ferry_mpi "$SP_DIR"

requirements:
  build:
    - ${{ compiler("c") }}
    - sysroot_${{ target_platform }} 2.28.*
    - rust >=1.94
  host:
    - python
    # These only choose the Python: their builds for each other lag behind the newest.
    - mpi4py
    - openmpi >=5,<7
  ignore_run_exports:
    from_package:
      - mpi4py
      - openmpi
  run:
    - python
    - mpi4py
    - openmpi >=5,<7

tests:
  - script:
      - ferry --version
      - python -c "import ferry_mpi"

about:
  summary: Makes a stock Open MPI GPU-aware, with no rebuild
  license: BSD-3-Clause
  license_file: LICENSE
