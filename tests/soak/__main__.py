import faulthandler
import sys

from tests.soak.run import main
from tests.soak.vitals import return_freed_memory

return_freed_memory()
# A round that hangs where no timeout reaches ends the process, with the stack of every thread.
sys.exit(main(on_round=lambda: faulthandler.dump_traceback_later(300, exit=True)))
