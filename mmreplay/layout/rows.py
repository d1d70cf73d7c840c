"""The numbers that give meaning to ids, to pointers, and to `steps` and `next`. Kernels compile them in."""

# The first three columns of every partition.
STEPS, NEXT, PRIORITY = range(3)

# A row of `steps`, in bytes. References to frames follow.
FLAGS, PREVIOUS, TIME, EPISODE, REFERENCES = 0, 4, 8, 12, 20
# A reference to a frame of a group, in bytes: the group's first row, how many rows it has, and the frame.
GROUP_ROWS, GROUP_INDEX, GROUP_REFERENCE = 8, 12, 16
GROUP_ROW_BYTES = 64
STREAM_SHIFT = 8  # the stream shares a word with the flags
TERMINATED, TRUNCATED, IS_LAST, HAS_NEXT_OBS, WRITTEN = 1, 2, 4, 8, 128
CUT = -1  # in `next`: the episode was cut here, and its stream has no later step yet
MAX_LINK = (1 << 31) - 1

PARTITION_SHIFT = 48
STEP_MASK = (1 << PARTITION_SHIFT) - 1

# A pointer to an updated value is 0, or a slot with UPDATED set. A value of up to SMALL_BYTES stands in place
# of the slot. TURNS counts the changes, so that a reader notices one that has led back to the same slot.
SLOT_MASK, SMALL_BYTES = (1 << 32) - 1, 4
UNSAVED, TURN, UPDATED = 1 << 32, 1 << 33, 1 << 62
TURNS = UPDATED - TURN
