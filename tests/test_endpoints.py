"""A judge or a refiner behind an OpenAI-compatible server: a mock of one, and llama.cpp's, both on loopback."""

import http.server
import json
import math
import random
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import pytest

import jaxpo
from jaxpo import endpoints
from tests import helpers

pytest.importorskip("openai")
RUBRIC = Path(__file__).parent / "rubric.toml"


class Handler(http.server.BaseHTTPRequestHandler):
    """Like a real server, it never answers the same way twice."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((body, self.headers["Authorization"]))
        server.on_request()
        status = server.failures.pop() if server.failures else 200
        yes = server.yes or random.uniform(0.05, 0.6)
        likely = [
            {"token": token, "logprob": math.log(chance)} for token, chance in (("Yes", yes), (" no", 0.2), ("No", 0.1))
        ]
        logprobs = {"content": [likely[0] | {"top_logprobs": likely}]} if server.has_logprobs else None
        choice = {
            "message": {"role": "assistant", "content": body["messages"][-1]["content"][::-1]},
            "logprobs": logprobs,
        }
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(
            json.dumps({"choices": [choice]} if status == 200 else {"error": self.headers["Authorization"]}).encode()
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.requests, own.failures, own.yes, own.has_logprobs, own.on_request = [], [], None, True, lambda: None
        own.url = f"http://127.0.0.1:{own.server_port}/v1"
        monkeypatch.setenv("OPENAI_BASE_URL", own.url)
        monkeypatch.setenv("OPENAI_API_KEY", "secret")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
        yield own
        own.shutdown()


def test_requests_overlap_are_repeated_after_a_failure_and_keep_their_order(server):
    server.on_request = threading.Barrier(3, timeout=20).wait
    assert [reply.text for reply in jaxpo.Endpoint("m").ask(["ab", "cd", "ab", "ef"])] == ["ba", "dc", "ba", "fe"]
    server.on_request, server.failures = lambda: None, [500, 429]
    assert jaxpo.Endpoint("m").ask(["gh"])[0].text == "hg" and len(server.requests) == 6


def test_the_key_goes_only_to_its_own_server_and_into_no_message(server):
    jaxpo.Endpoint("m", base_url=server.url).ask(["a"])
    server.failures = [401]
    with pytest.raises(jaxpo.InputError, match="401") as refusal:
        jaxpo.Endpoint("m").ask(["a"])
    assert [key for _, key in server.requests] == ["Bearer none", "Bearer secret"]
    assert "secret" not in str(refusal.value)


def test_replies_outlast_a_line_that_a_kill_cut_short(server, tmp_path):
    def asked(*prompts):
        with endpoints.kept_in(tmp_path):
            return jaxpo.Endpoint("m").ask(prompts, first_tokens=True)

    first = asked("a")
    with (tmp_path / "host0.jsonl").open("a") as file:
        file.write('\n["abc", "un')
    both = asked("a", "b")
    assert asked("a", "b") == both and both[:1] == first and len(server.requests) == 2


def test_mistakes_are_found_before_the_weights_load(server, rows_file, tmp_path, no_loading, monkeypatch):
    options = {"rubric": RUBRIC, "judge": "openai:m", "max_new_tokens": 8}
    server.has_logprobs = False
    with pytest.raises(jaxpo.InputError, match="no log-probabilities"):
        helpers.train("grape", rows_file, tmp_path / "run", **options)
    monkeypatch.delenv("OPENAI_BASE_URL")
    with pytest.raises(jaxpo.InputError, match="Set OPENAI_BASE_URL"):
        helpers.train("grape", rows_file, tmp_path / "run", **options)
    with pytest.raises(jaxpo.InputError, match="must run in this process"):
        helpers.train("robustness", "notes", tmp_path / "run", env="notes", reviser="openai:m", steps=0)


def resumes_exactly(rows_file, tmp_path, requests):
    options = {"rubric": RUBRIC, "judge": "openai:m", "max_new_tokens": 8, "group_size": 4, "steps": 3, "save_every": 1}
    whole = helpers.train("grape", rows_file, tmp_path / "whole", keep_checkpoints=3, **options)
    shutil.copytree(whole.path, tmp_path / "resumed")
    for name in ("checkpoints/2", "checkpoints/3"):
        shutil.rmtree(tmp_path / "resumed" / name)
    (tmp_path / "resumed" / ".finished").unlink()
    requests.clear()
    helpers.assert_same_run(helpers.train("grape", rows_file, tmp_path / "resumed", **options), whole)
    return whole


@pytest.mark.integration
def test_a_resume_is_exact_although_the_server_is_not(server, rows_file, tmp_path):
    assert any(resumes_exactly(rows_file, tmp_path, server.requests).curve("grad_norm").values())
    assert len(server.requests) == 1  # the check that it is there


def test_a_judgement_is_the_share_of_yes_and_a_refiner_reads_the_reply(server, rows_file):
    from jaxpo.methods.papers.grape.judges import load_judge
    from jaxpo.methods.papers.pats.refiners import Request, load_refiner

    server.yes = 0.5
    assert load_judge("openai:m")._judge(["Is it?"])[0][:2] == pytest.approx((0.5 / 0.8, 0.2))
    request = Request("fetch", "expand", [], [])
    (edits,) = load_refiner("openai:m")([request], helpers.setup(jaxpo.methods.sft(), rows_file))
    assert "fetch" in server.requests[-1][0]["messages"][0]["content"] and {edit.op for edit in edits} == {"unreadable"}


@pytest.fixture
def llama_server(smol, tmp_path, monkeypatch):
    if (program := shutil.which("llama-server")) is None:
        pytest.skip("llama.cpp's llama-server is not on the PATH")
    pytest.importorskip("gguf")
    from benchmarks.gguf_file import write_gguf

    write_gguf(helpers.SMOL, tmp_path / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        program,
        "-m",
        tmp_path / "model.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--parallel",
        4,
        "--offline",
    ]
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{port}/v1")
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    time.sleep(0.2)
            yield
        finally:
            process.kill()


@pytest.mark.slow
def test_llama_cpp_judges_as_the_same_model_does_in_process(llama_server, rows_file, tmp_path):
    from jaxpo.methods.papers.grape.judges import load_judge
    from jaxpo.methods.papers.grape.rubrics import read_rubric

    ctx = helpers.setup(jaxpo.methods.sft(), rows_file).at(1)
    item = next(item for items in read_rubric(RUBRIC).categories.values() for item in items if item.criterion)
    episodes = [jaxpo.Episode((1, 0), ctx.data[0], (jaxpo.Turn((0,), (0,), text),)) for text in ("3", "a blue fish")]
    served, local = (load_judge(name)([(own, item) for own in episodes], ctx) for name in ("openai:m", helpers.SMOL))
    assert [own.score for own in served] == pytest.approx([own.score for own in local], abs=0.03)
    resumes_exactly(rows_file, tmp_path, [])
