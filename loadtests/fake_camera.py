"""Aravis's GigE camera on 127.0.0.1: python -m loadtests.fake_camera SCENE_FILE

Each frame has the bytes that the file holds at that moment. It runs until it is killed.
"""

import ctypes
import signal
import sys
from pathlib import Path

from service.line.cameras.aravis import Handle, call


@ctypes.CFUNCTYPE(None, Handle, Handle, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_uint32)
def expose(buffer: Handle, *_: object) -> None:
    scene = Path(sys.argv[1]).read_bytes()
    size = call("arv_fake_camera_get_payload", sensor, gives=ctypes.c_size_t)
    ctypes.memmove(call("arv_buffer_get_data", buffer, None), scene, min(len(scene), size))


if __name__ == "__main__":
    camera = call("arv_gv_fake_camera_new", "127.0.0.1", "fake")
    if not call("arv_gv_fake_camera_is_running", camera, gives=ctypes.c_int):
        sys.exit("the camera's port is taken")
    sensor = call("arv_gv_fake_camera_get_fake_camera", camera)
    call("arv_fake_camera_set_fill_pattern", sensor, expose, None, None)
    # It looks for a trigger this many times a second.
    call("arv_fake_camera_set_trigger_frequency", sensor, ctypes.c_double(100))
    signal.pause()
