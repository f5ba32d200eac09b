# Sourced by scripts/test and scripts/demo.
# use_environment FOLDER PIP_ARGUMENTS...  makes a virtual environment, installs into it, and activates it.
# It installs again only when the setup, the C sources or the arguments have changed. PYTHON chooses the interpreter.
use_environment() {
    local folder=$1 wanted
    shift
    wanted="$PWD $* $(cat setup.cfg setup.py tensorgen/kernels/*.[ch] | cksum)"
    if [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing into $folder, which takes a few minutes the first time."
        "${PYTHON:-python3}" -m venv "$folder"
        # The install goes on if the kernels do not compile, and the old ones must not then be tested in their place.
        rm -f "tensorgen/kernels/_compiled$("$folder/bin/python" -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))')"
        "$folder/bin/python" -m pip install --quiet --no-compile "$@"
        echo "$wanted" > "$folder/installed"
    fi
    export PATH="$PWD/$folder/bin:$PATH"
    # Nothing was compiled at install, so each module must be allowed to keep its bytecode once it is imported.
    unset PYTHONDONTWRITEBYTECODE
}
