import faulthandler
import sys

from tests.soak.leaks import return_freed_memory
from tests.soak.run import main

return_freed_memory()
# A round that hangs where no timeout reaches ends the process, with the stack of every thread.
sys.exit(main(on_round=lambda: faulthandler.dump_traceback_later(300, exit=True)))
