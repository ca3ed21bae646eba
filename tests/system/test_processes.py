import os
import signal
import subprocess
import sys
import time

from outlast.system import processes

WAITS = "import time; print(flush=True); time.sleep(100)"
HAS_A_CHILD = "import subprocess, time; print(subprocess.Popen(['sleep', '100']).pid, flush=True); time.sleep(100)"


def test_only_the_process_that_ran_that_module_at_that_time_is_found_and_killed():
    now = time.time()
    with subprocess.Popen([sys.executable, "-c", WAITS, "some.module"], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert processes.find_process(child.pid, "another.module", now - 100, now + 100) is None
        assert processes.find_process(child.pid, "some.module", now - 200, now - 100) is None
        assert processes.start_ticks(child.pid) >= processes.start_ticks(os.getpid())
        processes.kill_after_grace([processes.find_process(child.pid, "some.module", now - 100, now + 100)], 0)
        assert child.wait() == -signal.SIGKILL
    assert processes.start_ticks(child.pid) is None


def test_a_process_is_killed_with_the_programs_that_it_started():
    with subprocess.Popen([sys.executable, "-c", HAS_A_CHILD], stdout=subprocess.PIPE) as parent:
        assert processes.start_ticks(int(parent.stdout.readline())) is not None
        processes.kill_with_descendants(parent.pid)
        # The output ends only once the grandchild, which inherited it, is dead too.
        assert parent.communicate(timeout=50)[0] == b""
        assert parent.returncode == -signal.SIGKILL
