# Sourced by the scripts in this folder. `ensure_env [EXTRA]` leaves .venv ready and first on the PATH,
# with rowmax and that extra installed. PYTHON chooses the interpreter for a new .venv.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
VENV=$ROOT/.venv

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

is_recent_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

find_python() {
    local name
    for name in ${PYTHON:+"$PYTHON"} python3 python3.{11,12,13,14} python; do
        is_recent_python "$name" && echo "$name" && return
        [[ $name != "${PYTHON:-}" ]] || fail "PYTHON is $PYTHON, which is not Python 3.11 or newer"
    done
    fail "needs Python 3.11 or newer; install it, or point PYTHON at it"
}

# A .venv that was copied or moved still runs, but its scripts start the Python at the old place.
is_usable_venv() {
    is_recent_python "$VENV/bin/python" && [[ -e $VENV/bin/pip || -e $VENV/bin/rowmax ]] &&
        [[ ! -e $VENV/rowmax-root || $(<"$VENV/rowmax-root") == "$ROOT" ]]
}

make_venv() {
    local python
    python=$(find_python) || exit 1
    if [[ -n $(ls -A "$VENV" 2>/dev/null) && ! -e $VENV/pyvenv.cfg ]]; then
        fail "$VENV is not a virtual environment; move it away"
    fi
    echo "Creating $VENV" >&2
    "$python" -m venv --clear "$VENV" ||
        fail "cannot create $VENV; on Debian and Ubuntu, install python3-venv"
}

# The parts of pyproject.toml that decide what is installed.
wanted_install() {
    "$VENV/bin/python" - "$ROOT/pyproject.toml" <<'PYTHON'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    settings = tomllib.load(file)
print(settings["build-system"], settings["project"], settings["tool"]["hatch"])
PYTHON
}

ensure_env() {
    local extra=${1:-} wanted stamp
    is_usable_venv || make_venv
    echo "$ROOT" >"$VENV/rowmax-root"
    wanted=$(wanted_install) || exit 1
    stamp=$VENV/rowmax-installed${extra:+-$extra}
    if [[ ! -e $stamp || $(<"$stamp") != "$wanted" || ! -e $VENV/bin/rowmax ]]; then
        echo "Installing rowmax${extra:+[$extra]} into $VENV" >&2
        [[ -e $VENV/bin/pip ]] || "$VENV/bin/python" -m ensurepip --default-pip >&2
        (cd "$ROOT" && "$VENV/bin/python" -m pip install --quiet --no-compile --editable ".${extra:+[$extra]}" >&2) ||
            fail "pip could not install rowmax; its reason is above"
        echo "$wanted" | tee "$stamp" >"$VENV/rowmax-installed"
    fi
    # Compiling every module would take half of the install's time, so each is compiled at its first import.
    unset PYTHONDONTWRITEBYTECODE
    export VIRTUAL_ENV=$VENV PATH=$VENV/bin:$PATH
}
