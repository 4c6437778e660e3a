"""A GigE Vision or USB3 Vision camera. It is opened by its address, so nothing is broadcast."""

import ctypes
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64

from models.images.raw import PixelFormat, Raw
from service.line.cameras.aravis import GIGE, Handle, call, checked, library
from service.line.cameras.base import Frame, Source
from service.line.config import GenICam
from service.line.results import Failed, Fault, Trigger

CONTROL_PORT = 3956
BUFFERS = 16
CONTINUOUS, SUCCESS = 0, 0  # Aravis's acquisition mode, and its status of a whole frame.
WAIT_SECONDS, FREE_RUN_SECONDS = 0.2, 5


class GenICamera(Source):
    idle_seconds = 0.25

    def __init__(self, config: GenICam) -> None:
        self._config = config
        library()

    def _open(self, stack: ExitStack) -> Handle:
        def owned(handle: Handle) -> Handle:
            stack.callback(call, "g_object_unref", handle)
            return handle

        if not (address := self._config.address):
            call("arv_disable_interface", GIGE)
            return owned(checked("arv_camera_new", self._config.usb_id))
        with socket.socket(type=socket.SOCK_DGRAM) as route:  # This sends nothing.
            route.connect((str(address), CONTROL_PORT))
            ends = route.getsockname()[0], str(address)
        here, there = (owned(call("g_inet_address_new_from_string", end)) for end in ends)
        device = owned(checked("arv_gv_device_new", here, there))
        return owned(checked("arv_camera_new_with_device", device))

    @contextmanager
    def connected(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._camera = camera = self._open(stack)
            self._device = call("arv_camera_get_device", camera)
            with suppress(OSError):  # A program that was killed has left it running.
                checked("arv_camera_stop_acquisition", camera)
            checked("arv_camera_set_acquisition_mode", camera, CONTINUOUS)
            checked("arv_camera_set_trigger", camera, self._config.trigger)
            for name, value in self._config.features.items():
                text = str(value).lower() if isinstance(value, bool) else value
                checked("arv_device_set_features_from_string", self._device, f"{name}={text}")
            name = checked("arv_camera_get_pixel_format_as_string", camera, gives=c_char_p)
            self._format = PixelFormat.parse(name.decode().replace("8Packed", "8"))
            self._stream = checked("arv_camera_create_stream", camera, None, None)
            stack.callback(call, "g_object_unref", self._stream)
            size = c_size_t(checked("arv_camera_get_payload", camera, gives=c_uint))
            for _ in range(BUFFERS):
                call("arv_stream_push_buffer", self._stream, call("arv_buffer_new", size, None))
            checked("arv_camera_start_acquisition", camera)
            yield
            checked("arv_camera_stop_acquisition", camera)

    def idle(self) -> None:
        checked("arv_device_read_register", self._device, c_uint64(0), byref(c_uint32()))

    def _wait(self, seconds: float) -> Frame | None:
        microseconds = c_uint64(max(1, round(seconds * 1e6)))
        if not (buffer := call("arv_stream_timeout_pop_buffer", self._stream, microseconds)):
            return None
        try:
            if call("arv_buffer_get_status", buffer, gives=c_int) != SUCCESS:
                raise Failed(Fault.CAMERA, "its frame arrived incomplete")
            width, height = (
                call(f"arv_buffer_get_image_{side}", buffer, gives=c_int)
                for side in ("width", "height")
            )
            start = call("arv_buffer_get_image_data", buffer, byref(size := c_size_t()))
            raw = Raw(width, height, self._format)
            return Frame(ctypes.string_at(start, min(size.value, raw.length)), raw)
        finally:
            call("arv_stream_push_buffer", self._stream, buffer)

    def _triggered(self, seconds: float) -> Frame:
        """After any fault it connects again. So a late frame never reaches the next trigger."""
        if call("arv_stream_try_pop_buffer", self._stream):
            raise OSError("it sent a frame that nobody had asked for")
        checked("arv_camera_software_trigger", self._camera)
        try:
            if frame := self._wait(seconds):
                return frame
        except Failed as error:
            raise OSError(str(error)) from None
        raise OSError("it sent no frame in time")

    def take(self, trigger: Trigger) -> Frame:
        return self._triggered(trigger.deadline - time.monotonic())

    def next(self) -> Frame | None:
        if self._config.trigger == "Software":
            return self._triggered(FREE_RUN_SECONDS)
        self.idle()
        return self._wait(WAIT_SECONDS)
