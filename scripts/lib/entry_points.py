"""Holds the table of native/cuda/src/api.rs to a real driver: entry_points.py LIBRARY API_RS

The driver knows which symbol each function had in each version of CUDA. That checks a name's `_v2`
and its `since` as well as its spelling.
"""

import ctypes
import re
import sys

OLDEST_CUDA = (11, 4)

driver = ctypes.CDLL(sys.argv[1])
with open(sys.argv[2], encoding="utf-8") as file:
    source = re.sub(r"//.*", "", file.read())

# Every name that the file mentions counts, so a change in the table's form cannot hide one.
since = {name: OLDEST_CUDA for name in re.findall(r"\bcu[A-Z]\w*", source)}
optional = re.findall(r"since \((\d+), (\d+)\) =>\s*(cu\w+)", source)
since.update({name: (int(major), int(minor)) for major, minor, name in optional})
if "cuLaunchKernel" not in since or not optional:
    sys.exit("the table of entry points was not found")


def fault(name, major, minor):
    if not hasattr(driver, name):
        return f"the driver has no {name}"
    found, function = ctypes.c_void_p(), re.sub(r"_v\d+$", "", name)
    version, flags = 1000 * major + 10 * minor, ctypes.c_uint64(0)
    driver.cuGetProcAddress(function.encode(), ctypes.byref(found), version, flags)
    if found.value is None:
        return f"{name} is newer than CUDA {major}.{minor}"
    if found.value != ctypes.cast(driver[name], ctypes.c_void_p).value:
        return f"in CUDA {major}.{minor}, {function} is another symbol than {name}"
    return None


faults = [text for name, version in since.items() if (text := fault(name, *version))]
if faults:
    sys.exit("\n".join(faults))
print(f"All {len(since)} entry points resolve, of which {len(optional)} are optional.")
