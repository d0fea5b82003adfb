"""What to do about each broken rule of a dataset."""

READING = (
    "If that error is about a thread or an event loop, open the connection or client where it is "
    "used, because a loader has its own of both. Otherwise repair the method or the sample."
)
WHOLE_BATCHES = "Give one row for each index, and write to every array of out."
ORDER = (
    "gives the same batch when its indices are swapped. Return the rows in the order of the "
    "indices, even if you sort them to read, or a row will be taken for another sample."
)
OWN_SAMPLES = (
    "A batch is collated after all its samples were read. Return a new array or dict each time, or "
    "a copy of the one that is reused."
)
REUSED_BATCH = (
    "reuses its buffer in get_batch, which is safe for one call at a time. Set neither thread_safe "
    "nor more than one thread. With concurrent=False, check_dataset does not warn of this."
)
REUSED_ITEM = (
    "That is safe only with batch_size=None, or in a Pipeline without batch(), where each item is "
    "copied before the next is read."
)
DETERMINISM = (
    "Draw from al.rng(), not from random, np.random, torch or a generator that the dataset keeps; "
    "seed what the constructor draws; and do not change stored data in place."
)
STREAM_DETERMINISM = (
    f"{DETERMINISM} If each pass is meant to go on from the one before, give check_dataset a "
    "function that makes the stream."
)
THREADS = (
    "Calls share something, such as a file's position or a buffer. Use os.pread, a handle for each "
    "thread or a lock, and return new arrays. Or keep to one thread: set neither thread_safe nor "
    "num_workers, and check with concurrent=False."
)
COROUTINES = (
    "Calls share something across an await, such as a file's position or a buffer. Keep it in "
    "local variables, or hold an asyncio.Lock. Or load with concurrency=1, and check with "
    "concurrent=False."
)
RESUME = (
    "state_dict must hold all that decides the samples still to come, and count a sample before it "
    "is yielded. After load_state_dict, the next pass must go on from there."
)
