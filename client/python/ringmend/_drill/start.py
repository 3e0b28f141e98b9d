"""Each rank of a trial runs this program, with the arguments `SCRIPT ...` or `-m MODULE ...`."""

import os
import sys

if __name__ == "__main__":
    # Unless an option forbids it, the interpreter has put this folder where the program's belongs.
    extends_path = sys.path[0] == os.path.dirname(os.path.realpath(__file__))
    del sys.path[: int(extends_path)]
    from ringmend._drill.rank.program import run_program

    run_program(extends_path)
