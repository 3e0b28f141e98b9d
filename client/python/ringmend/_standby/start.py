"""The launcher runs this program, with the arguments `SCRIPT ...` or `-m MODULE ...`."""

import importlib.util
import os
import sys

if __name__ == "__main__":
    folder = os.path.dirname(__file__)
    # Unless an option forbids it, the interpreter has put this folder where the program's belongs.
    extends_path = sys.path[0] == os.path.dirname(os.path.realpath(__file__))
    del sys.path[: int(extends_path)]
    spec = importlib.util.spec_from_file_location("_ringmend_standby", f"{folder}/__init__.py")
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{spec.name}.serve").serve(extends_path).run()
