import faulthandler
import sys

from tests.soak.run import main

# A round that hangs where no timeout reaches ends the process, with the stack of every thread.
sys.exit(main(on_round=lambda: faulthandler.dump_traceback_later(300, exit=True)))
