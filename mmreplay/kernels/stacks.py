"""Takes stacks of frames apart and puts them together. `field.unit` is 0 unless they are interleaved."""

from mmreplay.kernels.addresses import Address
from mmreplay.kernels.compiling import inline, inner
from mmreplay.kernels.native import equal, get_u8, get_u32, put_8, put_32
from mmreplay.kernels.tables import FieldState


@inline
def _is_four_bytes(field: FieldState) -> bool:
    """Atari with channels last, which is common enough for loops that LLVM can vectorise."""
    return bool(field.unit == 1 and field.stack == 4)


@inner
def is_shifted(field: FieldState, before: Address, after: Address) -> bool:
    """Whether `after` is `before` without its oldest frame, and with a new one."""
    if not field.unit:
        return bool(equal(before + field.frame_bytes, after, field.size - field.frame_bytes))
    difference = 0
    if _is_four_bytes(field):
        for pixel in range(field.frame_bytes):
            difference |= get_u32(before, pixel) >> 8 ^ get_u32(after, pixel) & 0xFFFFFF
    else:
        pixel_bytes = field.unit * field.stack
        for start in range(0, field.size, pixel_bytes):
            for byte in range(start, start + pixel_bytes - field.unit):
                difference |= get_u8(before, byte + field.unit) ^ get_u8(after, byte)
    return difference == 0


@inner
def extract_frame(field: FieldState, target: Address, value: Address, frame: int) -> None:
    """Copies one frame of the interleaved stack at `value` to `target`."""
    if _is_four_bytes(field):
        for pixel in range(field.frame_bytes):
            put_8(target, pixel, get_u32(value, pixel) >> 8 * frame)
    else:
        unit, stack = field.unit, field.stack
        for start in range(0, field.frame_bytes, unit):
            for byte in range(unit):
                put_8(target, start + byte, get_u8(value, start * stack + frame * unit + byte))


@inner
def interleave(field: FieldState, target: Address, frames: Address) -> None:
    """Writes frames that lie one after another as a value whose last axis runs over them."""
    size, unit, stack = field.frame_bytes, field.unit, field.stack
    if _is_four_bytes(field):
        second, third, fourth = frames + size, frames + 2 * size, frames + 3 * size
        for pixel in range(size):
            low = get_u8(frames, pixel) | get_u8(second, pixel) << 8
            put_32(target, pixel, low | get_u8(third, pixel) << 16 | get_u8(fourth, pixel) << 24)
        return
    for frame in range(stack):
        for start in range(0, size, unit):
            for byte in range(unit):
                put_8(
                    target, start * stack + frame * unit + byte, get_u8(frames, frame * size + start + byte)
                )
