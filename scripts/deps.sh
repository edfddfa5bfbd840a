# shellcheck shell=bash
# Sourced by the other scripts. Moves to the repository's root, and installs tools into .deps/ the first time
# that they are needed. Nothing outside .deps/ is changed.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
DEPS=$PWD/.deps

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# conda_environment NAME PACKAGE...: makes .deps/NAME hold these packages of conda-forge.
conda_environment() {
    local prefix=$DEPS/$1 installer
    shift
    [[ -f $prefix/.packages && $(<"$prefix/.packages") == "$prefix $*" ]] && return
    echo "Installing $* into $prefix" >&2
    rm -rf "$prefix"
    if installer=$(type -P micromamba || type -P mamba || type -P conda); then
        "$installer" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2
    else
        python3 -m pip install --quiet --upgrade --target "$DEPS/rattler" 'py-rattler>=0.20,<1' >&2 &&
            PYTHONPATH=$DEPS/rattler python3 scripts/conda_create.py "$prefix" "$@"
    fi || fail "cannot install $* from conda-forge. Put micromamba or conda on PATH, or install Python's pip."
    echo "$prefix $*" >"$prefix/.packages"
}

# debian_suite SUITE: reads the lists of another Debian suite from the system's mirror, into a state of apt's that is
# kept in .deps/. The two functions below need it. A suite may name another architecture, as in trixie:arm64.
debian_suite() {
    local apt=$DEPS/apt-$1 suite=${1%:*} architecture mirror
    if [[ $1 == *:* ]]; then architecture=${1#*:}; else architecture=$(dpkg --print-architecture); fi
    # shellcheck disable=SC2016 # apt expands this.
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p) || return
    mkdir -p "$apt"/{lists,archives}/partial
    printf '%s [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n' \
        deb "$mirror" "$suite" deb-src "$mirror" "$suite" >"$apt/sources.list"
    cat >"$apt/conf" <<END
#clear APT::Update;
#clear Acquire::IndexTargets::deb::DEP-11;
Acquire { Languages "none"; GzipIndexes "false"; };
#clear APT::Architectures;
APT { Architecture "$architecture"; Architectures { "$architecture"; }; };
APT::Sandbox::User "$(id -un)";
Dir::Etc { SourceList "$apt/sources.list"; SourceParts "-"; };
Dir::State "$apt" { status "/dev/null"; };
Dir::Cache "$apt" { pkgcache "packages.bin"; };
END
    debian_apt "$1" -qq --error-on=any update
}

# debian_apt SUITE ARGUMENT...
debian_apt() {
    apt-get -c "$DEPS/apt-$1/conf" "${@:2}"
}

# debian_unpack SUITE FOLDER PACKAGE...
debian_unpack() (
    mkdir -p "$2"
    cd "$2" || exit
    debian_apt "$1" -qq download "${@:3}"
    for package in *.deb; do dpkg-deb --extract "$package" .; done
    rm ./*.deb
)

# from_manual START ARGUMENT...: runs the manual's command that starts like this, with further arguments.
from_manual() {
    local line
    line=$(awk -v start="$1" 'index($0, start) == 1 { sub(/ +#.*/, ""); print; exit }' "$DEPS"/../{README.md,docs/*.md})
    [[ -n $line ]] || fail "the manual has no command that starts with $1"
    eval "$line \"\${@:2}\""
}

# publish_last_commit FOLDER: makes a repository there, whatever the state of this checkout, and sets `url` to it.
publish_last_commit() {
    git init --quiet --bare "$1"
    git -C "$1" fetch --quiet --update-shallow "$PWD" "HEAD:$(git -C "$1" symbolic-ref HEAD)"
    # shellcheck disable=SC2034
    url=file://$1
}

need_compilers() {
    command -v cargo >/dev/null || fail "cargo is not on PATH. Install Rust with rustup."
    command -v "${CC:-cc}" >/dev/null || fail "there is no C compiler. On Debian, \`apt install build-essential\` installs one."
}

# Keeps the Open MPI on PATH if it is a 5.0 that loads components, else puts conda-forge's first.
need_open_mpi() {
    local found packages=('openmpi=5.0')
    found=$(ompi_info --parsable 2>/dev/null) || true
    if [[ $found != *ompi:version:full:5.0.* || $found != *option:dlopen:yes* ]] || ! command -v mpicc >/dev/null; then
        # UCX needs it to take part in comparisons on an NVIDIA GPU.
        [[ -e /dev/nvidiactl ]] && packages+=('cuda-cudart=12')
        conda_environment openmpi "${packages[@]}"
        PATH=$DEPS/openmpi/bin:$PATH
    fi
    # conda's mpicc would call conda's own compiler.
    export OMPI_CC=${OMPI_CC:-cc} OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
}

need_linters() {
    conda_environment lint shellcheck 'python=3.12' ruff mypy matplotlib-base py-rattler
    PATH=$DEPS/lint/bin:$PATH
}
