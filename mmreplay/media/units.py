"""The units that H.264 and HEVC packets consist of, as far as their first bytes tell what they are."""


def split(data: bytes) -> list[bytes]:
    """Units have either their lengths or a mark before them."""
    units, at = [], 0
    while at < len(data):
        start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4])
        units.append(data[start:at])
    units = units if at == len(data) else [unit.rstrip(b"\0") for unit in data.split(b"\0\0\1")]
    return [unit for unit in units if len(unit) > 1]


def parameters(codec: str, units: list[bytes]) -> list[bytes]:
    """Those that set the decoder up."""
    if codec == "h264":
        return [unit for unit in units if unit[0] & 31 in (7, 8)]
    return [unit for unit in units if unit[0] >> 1 & 63 in (32, 33, 34)]


def is_intra(units: list[bytes]) -> bool:
    """For H.264, where a slice starts with its place and its type."""
    first = next((unit for unit in units if unit[0] & 31 in (1, 5)), b"\5")
    return first[0] & 31 == 5 or first[1] == 0b1_0001000 or first[1] >> 4 == 0b1_011


def is_restart(units: list[bytes]) -> bool:
    """For H.264: whether they are a key frame at which the decoder forgets all earlier frames."""
    return any(unit[0] & 31 == 5 for unit in units)


def is_dispensable(units: list[bytes]) -> bool:
    """For H.264: whether they are a frame to which no other refers."""
    return bool(units) and all(unit[0] in (1, 6, 9) for unit in units)  # such slices, messages, delimiters
