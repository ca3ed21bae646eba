import pytest

from outlast.system.memory import room_in_control_groups

CGROUP_V2 = {"job/memory.max": "1000", "job/memory.stat": "anon 300\nfile 600", "job/step/memory.max": "max"}
CGROUP_V1 = {"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": "total_rss 300"}


@pytest.mark.parametrize(
    ("membership", "files"), [("0::/job/step", CGROUP_V2), ("5:cpu:/\n4:memory:/host/job", CGROUP_V1)]
)
def test_a_containers_limit_is_seen(tmp_path, membership, files):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert room_in_control_groups(tmp_path) == [700]
