"""The calls into CUDA's driver that need no kernel, against a stand-in for it."""

import threading
from types import SimpleNamespace

import pytest

pytest.importorskip("triton", minversion="3.6")

from dotwise.runtime import driver


def test_a_thread_with_no_context_gets_its_devices_primary_one_and_another_keeps_its_own(monkeypatch):
    current = threading.local()

    cuda = SimpleNamespace(
        cuCtxGetCurrent=lambda: (0, getattr(current, "context", 0)),
        cuCtxSetCurrent=lambda context: setattr(current, "context", context) or (0,),
        cuDeviceGet=lambda index: (0, index),
        cuDevicePrimaryCtxRetain=lambda device: (0, 100 + device),
    )
    monkeypatch.setattr(driver, "bindings", lambda: cuda)
    monkeypatch.setattr(driver, "_primary_context", driver._primary_context.__wrapped__)
    current.context, found = 7, []
    thread = threading.Thread(target=lambda: found.append(driver.ensure_context(3) or current.context))
    thread.start()
    thread.join()
    driver.ensure_context(3)
    assert (found, current.context) == ([103], 7)
