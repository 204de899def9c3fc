"""The drop-in beside other threads."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dotwise
from tests.override.test_switch import in_force
from tests.support import DEVICE, LOST, whole

pytestmark = pytest.mark.usefixtures("cpu")

SWITCHING = """
import sys, threading, time, torch, dotwise
torch.set_num_threads(1)
sys.setswitchinterval(1e-5)
a, model, done, counts = torch.ones(8, 8), torch.nn.Linear(8, 8), threading.Event(), [0, 0]

def multiply():
    while not done.is_set():
        assert (a @ a == 8).all()
        counts[0] += 1

dotwise.assign(model, {}).remove()
(thread := threading.Thread(target=multiply)).start()
while min(counts) < 400 and thread.is_alive():
    with dotwise.enabled("fp16x3"):
        time.sleep(0)
    with dotwise.assign(model, {"": "fp16x3"}):
        time.sleep(0)
    counts[1] += 1
alive = thread.is_alive()
done.set()
sys.exit(not alive)
"""


def test_switching_beside_a_thread_that_multiplies_disturbs_neither():
    done = subprocess.run([sys.executable, "-c", SWITCHING], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_threads_own_block_holds_whatever_another_enters():
    entered, seen = threading.Barrier(2, timeout=60), []

    def other():
        with dotwise.enabled("tf32"):
            entered.wait()
            seen.append(in_force())
            entered.wait()

    with dotwise.enabled("tf32rn"):
        (thread := threading.Thread(target=other)).start()
        entered.wait()
        own = in_force()
        entered.wait()
        thread.join()
    assert (own, seen) == ("tf32rn", ["tf32"])


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_workers_block_reaches_no_thread_that_was_running_before_it():
    with ThreadPoolExecutor(1) as pool:
        block = dotwise.enabled("tf32")
        pool.submit(block.__enter__).result()
        try:
            assert (in_force(), pool.submit(in_force).result()) == (None, "tf32")
        finally:
            pool.submit(block.__exit__).result()


@pytest.mark.parametrize(
    ("process", "block", "expected"),
    [("tf32", "ieee", None), ("ieee", "tf32", None), ("tf32", "tf32rn", "tf32rn")],
)
def test_a_block_reaches_a_thread_that_it_starts_unless_it_is_coarser(process, block, expected):
    dotwise.enable(process)
    assert in_a_new_thread(dotwise.enabled(block)(lambda: in_a_new_thread(in_force))) == expected


def test_a_workers_block_holds_in_its_backward_pass_which_a_gpu_would_run_elsewhere():
    x, weight = whole(4, 8, device=DEVICE), whole(8, 8, device=DEVICE).detach()

    def gradient():
        with dotwise.enabled("tf32"):
            found = torch.autograd.grad((x @ (weight * LOST)).sum(), x)[0]
        return found, torch.autograd.is_multithreading_enabled()

    found, multithreading = in_a_new_thread(gradient)
    assert (torch.equal(found, weight.sum(1).expand(4, 8)), multithreading) == (True, True)


def test_every_thread_reads_the_tag_of_compiled_graphs():
    with dotwise.enabled("fp16x3"):
        tag = torch.compiler.config.cache_key_tag
        assert ("dotwise" in tag, in_a_new_thread(lambda: torch.compiler.config.cache_key_tag)) == (True, tag)


LATE = """
import atexit, sys, threading, torch, dotwise
from types import SimpleNamespace

def first_product():
    if torch.cuda.is_available():
        a = torch.ones(256, 256, device="cuda")
        print(int(dotwise.matmul(a, a, precision="fp16x3")[0, 0]))
    else:
        from dotwise.runtime import compiling
        compiling.devices.describe_gpu = lambda _: SimpleNamespace(target=SimpleNamespace(name="sm_90"))
        print(*compiling.compile_all([SimpleNamespace(binary_key=0, compile=lambda *_: 256)], 0))

if sys.argv[1] == "thread":
    threading.Thread(target=lambda: (threading.main_thread().join(), first_product())).start()
else:
    atexit.register(first_product)
"""


@pytest.mark.parametrize("where", ["thread", "exit handler"])
def test_the_first_kernel_compiles_after_the_main_thread_has_ended(kernels, where):
    done = subprocess.run([sys.executable, "-c", LATE, where], capture_output=True, text=True, timeout=200)
    assert done.stdout == "256\n", done.stderr
