"""A submitted job is data. These go straight to the routes, since a user need not use our client."""

import hashlib
import json
from collections import Counter

import pytest

from outlast import InputError
from outlast.job.settings.job import Job
from outlast.server.admission import job_checks, submission
from outlast.server.config import ServerConfig, read_server_config
from outlast.server.queue import accounts, processes
from outlast.server.queue.environment import ALLOWED, environment_for_runs, withheld_variables
from outlast.system.secrets import looks_secret

BASE = {"model": {"pretrained": "lab/model"}, "data": {"train": "lab/rows:train"}, "budget": {"time": "1min"}}
ICL = {"type": "icl", "icl_task_type": "generation_task_with_answers", "dataset_uri": "s3://bucket/open/a.jsonl"}
WEIGHTS = {"m/model.safetensors": "", "m/config.json": {"model_type": "llama", "_name_or_path": "org/base"}}


def submit(routes, name, sections, files=None):
    hashes = {}
    for file, content in (files or {}).items():
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        hashes[file] = hashlib.sha256(data).hexdigest()
        routes.request("PUT", f"/api/files/{hashes[file]}", name, content=data)
    return routes.request("POST", "/api/runs", name, json={"job": BASE | sections, "files": hashes})


def assert_only_for_the_trusted(routes, cases):
    ada = routes.user("ada")
    routes.user("trusted", trusted=True)
    for key, *request in cases:
        refusal = submit(routes, "ada", *request)
        assert (refusal.status_code, refusal.json().get("key")) == (403, key), (request, refusal.text)
        assert submit(routes, "trusted", *request).status_code == 200, request
    assert ada.queue() == [] and ada.account()["reserved_seconds"] == 0


def test_code_and_the_servers_own_settings_are_only_for_the_trusted(routes):
    def architecture(**keys):
        return "model.architecture", {"model": {"architecture": {"model_type": "llama", **keys}}}

    assert_only_for_the_trusted(
        routes,
        [
            ("entrypoint", {"model": None, "data": {}, "entrypoint": "loop:main"}),
            ("evals.a", {"evals": {"a": {"type": "python", "function": "loop:score"}}}),
            ("evals.a", {"evals": {"a": {"type": "command", "argv": ["true"]}}}),
            ("evals.a.tasks.0", {"evals": {"a": {"type": "harness", "tasks": "upload://t.yaml"}}}, {"t.yaml": ""}),
            ("evals.a.tasks.0", {"evals": {"a": {"type": "harness", "tasks": "s3://bucket/open/t.yaml"}}}),
            ("evals.a.tasks.1", {"evals": {"a": {"type": "harness", "tasks": ["hellaswag", "humaneval"]}}}),
            ("evals.a.generation_kwargs", {"evals": {"a": ICL | {"generation_kwargs": {"compile_config": {}}}}}),
            ("evals.a.compute", {"evals": {"a": ICL | {"compute": {}}}}),
            ("evals.a.timeout", {"evals": {"a": ICL | {"timeout": "9days"}}}),
            ("evals", {"evals": {f"e{number}": ICL for number in range(40)}}),
            ("model.trust_remote_code", {"model": {"pretrained": "lab/model", "trust_remote_code": True}}),
            architecture(auto_map={"AutoConfig": "code.Config"}),
            architecture(attn_implementation="flash_attention_2"),
            architecture(text_config={"_experts_implementation": "x"}),
            architecture(backbones=[{"name": "org/repository"}]),
            ("workdir", {"workdir": "upload://w"}, {"w/a.txt": ""}),
            ("compute.env", {"compute": {"env": {"PYTHONPATH": "."}}}),
            ("compute.secrets", {"compute": {"secrets": ["OUTLAST_DATABASE_URL"]}}),
            ("compute.launcher", {"compute": {"launcher": "slurm"}}),
            ("compute.sbatch", {"compute": {"sbatch": ["--exclusive"]}}),
            ("trackers.webhook", {"trackers": {"webhook": {"url": routes.url}}}),
            ("trackers.wandb", {"trackers": {"wandb": {}}}),
        ],
    )


def test_a_setting_that_is_added_later_is_refused_until_it_is_listed():
    later = type("Job", (Job,), {"__annotations__": {"plugin": str}, "plugin": ""})
    job_checks.check_settings(later.model_validate(BASE))
    with pytest.raises(InputError, match="plugin: a submitted job cannot choose"):
        job_checks.check_settings(later.model_validate(BASE | {"plugin": "x"}))


def test_every_path_setting_is_confined(routes, tmp_path):
    def places(path):
        yield "data.train.0.path", {"data": {"train": path}}
        yield "data.validation.0", {"data": BASE["data"] | {"validation": path}}
        yield "data.chat_template", {"data": BASE["data"] | {"chat_template": path}}
        yield "model.pretrained", {"model": {"pretrained": path}}
        yield "model.tokenizer", {"model": BASE["model"] | {"tokenizer": path}}
        yield "train.teacher", {"train": {"teacher": path}}
        yield "evals.a.data.0", {"evals": {"a": {"type": "generate", "data": path}}}
        yield "evals.a.data.part", {"evals": {"a": {"type": "loss", "data": {"part": path}}}}
        yield "evals.a.dataset_uri", {"evals": {"a": ICL | {"dataset_uri": path}}}
        for key in ("tasks", "gauntlet", "data_root"):
            yield f"evals.a.{key}", {"evals": {"a": {"type": "gauntlet", "tasks": "s3://bucket/open/t", key: path}}}

    allowed = tmp_path / "allowed"
    (allowed / "link").symlink_to(routes.folder)
    paths = [f"{routes.folder}/runs", f"{allowed}/../lab", f"{allowed}/link/runs", f"{allowed}-not/a", f"{allowed}*/a"]
    paths += ["../../lab", "~/a", "lab/..", "lab/a/../../b", "other/name", "lab/name@pull", f"file://{allowed}"]
    paths += ["s3://bucket/opened", "s3://bucket/open/../closed", "s3://bucket/open*"]
    cases = [*places(f"{tmp_path}/private.jsonl"), *(case for path in paths for case in list(places(path))[:4:3])]
    cases.append(("model.pretrained", {"model": BASE["model"] | {"revision": "refs/pr/1"}}))
    assert_only_for_the_trusted(routes, cases)
    for path in (f"{allowed}/a", f"{allowed}/**/*.jsonl", "s3://bucket/open/a"):
        for _, sections in places(path):
            assert submit(routes, "ada", sections).status_code == 200, sections


def test_uploaded_files_cannot_name_code_or_other_files(routes, tmp_path):
    def model(**files):
        named = {f"m/{name.replace('__', '.')}": content for name, content in files.items()}
        return "model.pretrained", {"model": {"pretrained": "upload://m"}}, WEIGHTS | named

    def tasks(**task):
        sections = {"evals": {"a": {"type": "gauntlet", "tasks": "upload://t.yaml"}}}
        return "evals.a.tasks", sections, {"t.yaml": {"icl_tasks": [{"dataset_uri": "a.jsonl"} | task]}}

    folder, card = {"data": {"train": "upload://d"}}, {"d/README.md": "---\nconfigs: []\n---"}
    cases = [
        model(modeling__py=""),
        model(pytorch_model__bin=""),
        model(adapter_config__json={}),
        model(**{"journal/00000001__json": {}}),
        model(config__json={"auto_map": {"AutoModel": "a.B"}}),
        model(config__json={"_attn_implementation": "org/kernel"}),
        model(config__json={"quantization_config": {"quant_method": "x"}}),
        model(tokenizer_config__json={"vocab": f"{tmp_path}/private.txt"}),
        model(special_tokens_map__json={"fast_tokenizer_files": ["tokenizer.1.json"]}),
        model(model__safetensors__index__json={"weight_map": {"w": "../../other/model.safetensors"}}),
        tasks(dataset_uri=f"{tmp_path}/private.jsonl"),
        tasks(dataset_uri="../../other/a.jsonl"),
        tasks(dataset_uri="s3://bucket/closed/a.jsonl"),
        tasks(generation_kwargs={"compile_config": {}}),
        ("data.train.0.path", folder, card),
        ("data.train.0.path", folder, {"d/dataset_dict.json": {}}),
        ("data.train.0.path", {"data": {"train": "upload://d:train[:10%]"}}, {"d/a.jsonl": ""}),
        ("evals.a.dataset_uri", {"evals": {"a": ICL | {"dataset_uri": "upload://d"}}}, card),
    ]
    assert_only_for_the_trusted(routes, cases)
    usual = {"eos_token": "</s>", "added_tokens_decoder": {"2": {"content": "</s>"}}, "tokenizer_file": None}
    for _, *request in (model(tokenizer_config__json=usual), tasks()):
        assert submit(routes, "ada", *request).status_code == 200


def test_no_upload_is_placed_outside_its_folder(routes):
    routes.user("trusted", trusted=True)
    for names in (["../a"], ["/a"], ["a//b"], ["a\0"], ["x" * 300], ["a", "a/b"], ["a/b", "A/c"]):
        assert submit(routes, "trusted", {}, dict.fromkeys(names, "")).status_code == 422, names
    assert submit(routes, "trusted", {"data": {"train": "upload://../a"}}).status_code == 422
    assert not (routes.folder / "inputs").exists()


def test_a_model_can_be_ones_own_run_and_nobody_elses(routes):
    routes.user("ada"), routes.user("bob")
    first = submit(routes, "ada", {}).json()["run"]
    assert submit(routes, "bob", {"model": {"pretrained": first}}).status_code == 422
    second = submit(routes, "ada", {"model": {"pretrained": first}}).json()["run"]
    settings = routes.request("GET", f"/api/runs/{second}", "ada").json()["settings"]
    assert settings["model"]["pretrained"] == str(routes.rules.run_folder(first))


def test_the_administrators_settings_stand_even_against_a_default_written_out(tmp_path):
    rules = read_server_config(
        tmp_path, ["compute.launcher=slurm", "compute.ranks=2", "compute.partition=gpu"], 8, [], 1, 1
    )
    _, stored = job_checks.parse_job(BASE | {"compute": {"launcher": "local", "partition": None}}, rules)
    compute = processes.runnable_job(rules, "r-0", stored)["compute"]
    assert compute == {"launcher": "slurm", "partition": "gpu", "ranks": 2}


@pytest.mark.parametrize(("ranks", "nodes", "gpus"), [(1, 1, 1), (8, 1, 8), (12, 2, 6)])
def test_a_job_takes_no_more_of_a_cluster_than_its_ranks(tmp_path, ranks, nodes, gpus):
    rules = read_server_config(tmp_path, ["compute.launcher=slurm", "compute.gpus_per_node=8"], 16, [], 1, 1)
    _, stored = job_checks.parse_job(BASE | {"compute": {"ranks": ranks}}, rules)
    compute = processes.runnable_job(rules, "r-0", stored)["compute"]
    assert (compute["nodes"], compute["gpus_per_node"]) == (nodes, gpus)


def test_a_run_inherits_only_listed_variables_and_the_secrets_that_the_administrator_named(tmp_path):
    names = """PATH https_proxy HF_HOME HF_TOKEN AWS_SECRET_ACCESS_KEY OUTLAST_DATABASE_URL OUTLAST_KEY PGPASSWORD OTHER
        AZURE_STORAGE_CONNECTION_STRING AZURE_ANYTHING HF_ANYTHING RAY_REDIS_PASS WANDB_ANYTHING"""
    ours = dict.fromkeys(names.split(), "x") | {"HTTP_PROXY": "http://ada:made-up@proxy.test:3128"}
    rules = ServerConfig(tmp_path, secrets=("HF_TOKEN",))
    assert environment_for_runs(rules, ours).keys() == {"PATH", "https_proxy", "HF_HOME", "HF_TOKEN", "OMP_NUM_THREADS"}
    assert withheld_variables(rules, ours) == ["HTTP_PROXY"]
    for secrets, is_withheld in (((), True), (("HF_TOKEN",), False)):
        on_modal = ServerConfig(tmp_path, secrets=secrets, settings={"compute": {"launcher": "modal"}})
        assert ("HF_HUB_DISABLE_IMPLICIT_TOKEN" in environment_for_runs(on_modal, ours)) == is_withheld
    assert "HTTP_PROXY" in environment_for_runs(ServerConfig(tmp_path, secrets=("HTTP_PROXY",)), ours)
    assert not any(map(looks_secret, ALLOWED))


@pytest.mark.parametrize(
    ("overrides", "allow", "message"),
    [
        (["train.lr=1"], [], "only compute and trackers"),
        (["compute.launcher=slurm"], [], "--slots"),
        (["compute.secrets=[NEVER_SET_ANYWHERE]"], [], "not set"),
        ([], ["/"], "the server's own folder"),
        ([], ["./not-there"], "no such file"),
    ],
)
def test_a_server_refuses_rules_that_cannot_work(tmp_path, overrides, allow, message):
    with pytest.raises(InputError, match=message):
        read_server_config(tmp_path, overrides, None, allow, 1, 1)


def test_any_value_in_any_place_of_a_job_is_queued_or_refused_and_nothing_else(routes):
    """schemathesis sees a job as any object, and so seldom gets past its first check."""
    evals = {"a": ICL | {"generation_kwargs": {"top_k": 1}}, "b": {"type": "gauntlet", "tasks": "upload://t.yaml"}}
    evals |= {
        "c": {"type": "loss", "data": {"part": "upload://t.yaml"}},
        "d": {"type": "harness", "tasks": "hellaswag"},
    }
    job = BASE | {"name": "a", "evals": evals, "compute": {"ranks": 1}, "trackers": {}, "workdir": None, "seed": 0}
    job["model"] = {"architecture": {"model_type": "llama"}, "tokenizer": "upload://m", "revision": None}
    routes.user("ada", "1e9h")
    contents = WEIGHTS | {"t.yaml": {"icl_tasks": []}}
    assert submit(routes, "ada", job, contents).status_code == 200
    files = {name: hashlib.sha256((c and json.dumps(c)).encode()).hexdigest() for name, c in contents.items()}
    odd = [None, True, -1, 10**400, 1e308, "", "\0", "/" + "x" * 5000, "upload://", "upload://m", "r-" + "0" * 16]
    odd += ["1e308h", "1e-320s", "://", [], [[]], {}, {"": {"a.b": None}}]

    def changed(tree):
        for name, value in tree.items():
            inner = changed(value) if isinstance(value, dict) else ()
            yield from (tree | {name: other} for other in (*odd, *inner))

    [user], outcomes = accounts.all_users(routes.engine), Counter()
    for tree in changed(job):
        try:
            run = submission.submit(routes.rules, routes.engine, user, tree, files)[0]
        except InputError:
            outcomes["refused"] += 1
        else:
            outcomes[routes.request("GET", f"/api/runs/{run}", "ada").status_code] += 1
    assert outcomes.keys() == {"refused", 200}, outcomes
