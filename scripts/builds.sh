# shellcheck shell=bash
# Sourced after deps.sh. Installs the builds of Open MPI that ferry is tested on, each into .deps/NAME, with its
# mpirun, mpicc and ompi_info in bin/. Two of them have a Python with mpi4py there as well.

# shellcheck disable=SC2034
BUILDS=(conda-newest conda-oldest conda-middle wheel trixie sid aarch64)

install_build() {
    case $1 in
    conda-oldest) conda_environment "$1" 'openmpi=5.0.0' ;;
    conda-middle) conda_environment "$1" 'openmpi=5.0.6' 'python=3.12' mpi4py ;;
    conda-newest) conda_environment "$1" 'openmpi=5.0' ;;
    wheel) install_once "$1" install_wheel ;;
    aarch64) install_once "$1" install_aarch64 ;;
    trixie | sid) install_once "$1" install_debian "$1" ;;
    esac
}

# install_once NAME FUNCTION ARGUMENT...: the function gets the folder before its arguments.
install_once() {
    local prefix=$DEPS/$1
    [[ -f $prefix/.packages && $(<"$prefix/.packages") == "$prefix" ]] && return
    rm -rf "$prefix"
    "$2" "$prefix" "${@:3}"
    echo "$prefix" >"$prefix/.packages"
}

install_wheel() {
    python3 -m venv "$1"
    "$1/bin/python" -m pip install --quiet --only-binary :all: 'openmpi==5.0.*' mpi4py
}

# open_mpi_packages SUITE
open_mpi_packages() {
    # They pull in ROCm, for UCX, and the system's own tools.
    local needed='^(lib|zlib|openmpi|prrte|ibverbs)' unneeded='llvm|clang|z3|comgr|hip|hsa|perl|systemd|ssl|hwloc-plugins|libx'
    debian_apt "$1" --simulate --no-install-recommends install openmpi-bin |
        awk '$1 == "Inst" { print $2 }' | grep -E "$needed" | grep -vE "$unneeded"
}

# The suite's files go under root/. They need a newer C library than the system may have, so they bring their own.
install_debian() {
    local prefix=$1 root=$1/root packages file
    local libraries=$root/usr/lib/x86_64-linux-gnu
    debian_suite "$2" || fail "cannot read the packages of Debian $2"
    mapfile -t packages < <(open_mpi_packages "$2")
    debian_unpack "$2" "$root" libopenmpi-dev "${packages[@]}"
    conda_environment "${prefix##*/}/patchelf" patchelf
    for file in "$root"/usr/bin/{mpirun.openmpi,ompi_info,prte,prted}; do
        use_libraries_of "$prefix" "$file"
    done

    mkdir "$prefix/bin"
    local moved=(env {OPAL,PMIX,PRTE}_DESTDIR="$root" OMPI_PRTERUN="$root/usr/bin/prterun"
        PMIX_MCA_mca_base_component_path="$libraries/pmix2/lib/pmix")
    write_wrapper "$prefix/bin/mpirun" "${moved[@]}" "$root/usr/bin/mpirun.openmpi"
    write_wrapper "$prefix/bin/ompi_info" "${moved[@]}" "$root/usr/bin/ompi_info"
    write_wrapper "$prefix/bin/mpicc" cc -I"$libraries/openmpi/include" \
        "-Wl,--dynamic-linker=$libraries/ld-linux-x86-64.so.2,--disable-new-dtags,-rpath=$libraries" \
        -Wl,--allow-shlib-undefined,--no-as-needed "$libraries"/lib*mpi.so.40
}

# Debian's Open MPI for aarch64, and conda-forge's cross compilers. trixie's mpirun starts the ranks, and each program that
# mpicc makes is a script that runs the real one under qemu-user, with the libraries that ferry_for has put in guest/.
install_aarch64() {
    local prefix=$1 root=$1/root guest=$1/guest packages
    local libraries=$root/usr/lib/aarch64-linux-gnu compiler=$prefix/tools/bin/aarch64-conda-linux-gnu-gcc
    debian_suite trixie:arm64 || fail "cannot read the packages of Debian trixie for arm64"
    mapfile -t packages < <(open_mpi_packages trixie:arm64)
    debian_unpack trixie:arm64 "$root" lib{openmpi,event,hwloc,pmix}-dev "${packages[@]}"
    ln -s usr/lib "$root/lib"
    debian_unpack trixie "$prefix/qemu" qemu-user
    conda_environment aarch64/tools rust{,-std-aarch64-unknown-linux-gnu}=1.94 gcc_impl_linux-aarch64 'sysroot_linux-aarch64=2.34'

    mkdir "$prefix/bin" "$guest"
    ln -s "$DEPS"/trixie/bin/{mpirun,ompi_info} "$prefix/bin"
    write_wrapper "$guest/cc" "$compiler"
    # PMIx lays out its shared memory differently on each processor, so ranks ask for their own copy.
    local of_host=(-u LD_PRELOAD -u OMPI_MCA_opal_mca_base_component_path -u OPAL_DESTDIR -u PMIX_DESTDIR -u PMIX_MCA_mca_base_component_path)
    write_wrapper "$guest/run" env "${of_host[@]}" "$prefix/qemu/usr/bin/qemu-aarch64" -L "$root" \
        -E LD_PRELOAD=libferry.so -E LD_LIBRARY_PATH="$guest" -E PMIX_MCA_gds=hash
    write_wrapper "$guest/mpicc" "$compiler" -I"$libraries/openmpi/include" -Wl,--allow-shlib-undefined,--no-as-needed "$libraries/libmpi.so.40"
    cat >"$prefix/bin/mpicc" <<END
#!/usr/bin/env bash
# The last argument is the output.
source "$PWD/scripts/builds.sh"
"$guest/mpicc" "\${@:1:\$#-1}" "\${!#}.aarch64" && write_wrapper "\${!#}" "$guest/run" "\${!#}.aarch64"
END
    chmod +x "$prefix/bin/mpicc"
}

cross_build() (
    local tools=$DEPS/aarch64/tools/bin triple=aarch64-unknown-linux-gnu
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-conda-linux-gnu-gcc
    export CC_aarch64_unknown_linux_gnu=aarch64-conda-linux-gnu-gcc AR_aarch64_unknown_linux_gnu=aarch64-conda-linux-gnu-ar
    PATH=$tools:$PATH cargo build --locked --quiet --package ferry --package ferry-emulator --lib --target "$triple" --target-dir "$DEPS/aarch64/target"
    ln -sf "$DEPS/aarch64/target/$triple/debug"/lib{ferry,amdhip64}.so "$DEPS/aarch64/guest"
    ln -sf libamdhip64.so "$DEPS/aarch64/guest/libhiprtc.so"
)

# use_libraries_of PREFIX PROGRAM: makes a program start with the loader and the libraries of an unpacked suite.
use_libraries_of() {
    local libraries=$1/root/usr/lib/x86_64-linux-gnu patchelf=$1/patchelf/bin/patchelf
    "$patchelf" --set-interpreter "$libraries/ld-linux-x86-64.so.2" "$2"
    # An RPATH, unlike a RUNPATH, also serves the libraries that the program loads.
    "$patchelf" --force-rpath --set-rpath "$libraries" "$2"
}

# ferry_for NAME: prints the command to test with. Its benchmarks and checks load libmpi, so for an unpacked suite it is a
# copy that starts with the suite's loader.
ferry_for() {
    local prefix=$DEPS/$1 built=${CARGO_TARGET_DIR:-$PWD/target}/debug
    if [[ $1 == aarch64 ]]; then
        cross_build >&2 || return
    elif [[ -d $prefix/root ]]; then
        mkdir -p "$prefix/ferry"
        cp "$built/ferry" "$prefix/ferry"
        ln -sf "$built"/lib{ferry,amdhip64}.so "$prefix/ferry"
        use_libraries_of "$prefix" "$prefix/ferry/ferry"
        built=$prefix/ferry
    fi
    echo "$built/ferry"
}

# write_wrapper FILE COMMAND...
write_wrapper() {
    printf '#!/usr/bin/env bash\nexec %s "$@"\n' "$(printf '%q ' "${@:2}")" >"$1"
    chmod +x "$1"
}
