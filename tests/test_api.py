from support.commands import snapshot, tuiwatch


def test_a_job_gets_the_commands_text_with_its_own_latest_figures(machine, script):
    simulated = machine("rtx3090x6")
    job = script(
        """
        import torch, tuiwatch
        model = torch.nn.ModuleDict({"encoder": torch.nn.Linear(1024, 1024, device="cuda")})
        tuiwatch.watch(model)
        block = torch.empty(773 * MIB, dtype=torch.uint8, device="cuda")
        pause(text=tuiwatch.snapshot("memory.txt"))
        """,
        simulated.env(cuda=True),
    )
    text = job.next()["text"]
    assert (job.path.parent / "memory.txt").read_text("utf-8") == text
    for output in (text, tuiwatch("snapshot", env=simulated.env()).stdout):
        assert all(word in output for word in ("RTX 3090", str(job.pid), "encoder", "778")), output
    assert (job.finish(), job.stderr) == ("", "")


def test_an_unwritable_path_is_told_in_the_text(machine, script):
    job = script("import tuiwatch; pause(text=tuiwatch.snapshot('missing/memory.txt'))", machine().env())
    text = job.next()["text"]
    assert "A800" in text
    assert text.endswith("cannot write missing/memory.txt: No such file or directory\n")


def test_a_missing_library_is_told_in_the_text(script):
    job = script("sys.modules['pynvml'] = None; import tuiwatch; pause(text=tuiwatch.snapshot())")
    assert "pynvml" in job.next()["text"]
    assert (job.finish(), job.stderr) == ("", "")


def test_it_does_nothing_when_disabled(script, monkeypatch):
    monkeypatch.setenv("TUIWATCH_DISABLE", "1")
    job = script("import tuiwatch; pause(text=tuiwatch.snapshot('memory.txt'), loaded='pynvml' in sys.modules)")
    assert job.next() == {"text": "", "loaded": False}
    assert not (job.path.parent / "memory.txt").exists()


def test_readings_are_the_commands_json_and_keep_its_keys_when_there_are_none(machine, script):
    env = machine("titanx4").env()
    job = script(
        """
        import os, tuiwatch
        sys.modules["pynvml"] = None
        lacking = tuiwatch.readings()
        del sys.modules["pynvml"]
        read = tuiwatch.readings()
        os.environ["TUIWATCH_DISABLE"] = "1"
        pause(read=read, is_plain=read == json.loads(json.dumps(read)), lacking=lacking, off=tuiwatch.readings())
        """,
        env,
    )
    read, is_plain, lacking, off = job.next().values()
    printed = snapshot(env)
    assert is_plain
    assert read.keys() == lacking.keys() == off.keys() == printed.keys()
    assert (read["processes"], read["gpus"][0].keys()) == (printed["processes"], printed["gpus"][0].keys())
    assert "pynvml" in lacking["driver"]["error"]
    assert (off["gpus"], off["driver"]["error"]) == ([], "TUIWATCH_DISABLE is set.")
