"""`tuiwatch.why()` in a script. The notebook's side is in tests/commands/run/test_enable.py."""

import re

from support.commands import TUIWATCH

TITLE = "tuiwatch: PID"


def test_a_job_with_no_hook_is_told_its_variables_on_each_gpu_and_is_left_as_it_was(machine, script):
    job = script(
        """
        import gc, torch, tuiwatch, weakref
        gc.disable()
        def readings():
            return [(torch._C._cuda_hasPrimaryContext(each), torch.cuda.memory_stats(each)) for each in range(4)]
        def main():
            model = torch.nn.Linear(1024, 1024, bias=False, device="cuda:1")
            cache = [torch.empty(8 * MIB, device="cuda:2")]
            torch.empty(GIB, device="cuda:1")
            before, first = readings(), tuiwatch.why()
            is_same = readings() == before
            cache.append(torch.empty(4 * MIB, device="cuda:2"))
            second, kept = tuiwatch.why(), weakref.ref(cache[0])
            del cache
            pause(first=first, second=second, is_same=is_same, is_freed=kept() is None)
        main()
        """,
        machine().env(cuda=True),
    )
    first, second, is_same, is_freed = job.next().values()
    assert re.findall(r"Memory on (\S+) now", first) == ["cuda:1", "cuda:2"]
    assert all(words in first for words in ("weights 4.0 MiB", "peak was 4.00 GiB", "No stage has run")), first
    assert re.search(r"48 MiB +100% +2  main\(\): cache  grew by 16 MiB", second), second
    assert (is_same, is_freed, job.finish(), job.stderr) == (True, True, "", "")


def test_a_loop_is_told_its_stages_and_lines_and_an_except_block_its_oom(gpu, script):
    job = script(
        """
        import torch, tuiwatch
        model = torch.nn.Linear(1024, 1024).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        def attend():
            scores = torch.empty(64 * MIB, device="cuda")
            torch.empty(1 << 40, device="cuda")
        for step in range(2):
            batch = torch.ones(4096, 1024, device="cuda")
            model(batch).sum().backward(), optimizer.step()
            try:
                step or attend()
            except torch.cuda.OutOfMemoryError:
                pause(text=tuiwatch.why())
        pause(text=tuiwatch.why())
        """,
        gpu.env(cuda=True),
        launcher=(TUIWATCH, "run", "--trace"),
    )
    at_oom, later = job.next()["text"], job.next()["text"]
    assert all(words in at_oom for words in ("Out of memory, cuda:0", "Advice", "attend(): scores")), at_oom
    assert at_oom.count("Lines that allocated it") == 1
    assert all(words in later for words in ("step 2", "highest stage is backward", "batch = torch.ones(4096")), later
    assert "Out of memory" not in later and "OOM" not in later


def test_the_answer_appears_once_however_it_is_called_and_starts_no_cuda(gpu, script):
    job = script(
        """
        import code, os, torch, tuiwatch
        model = torch.nn.ModuleDict({"encoder": torch.nn.Linear(8, 8)})
        tuiwatch.why()
        print("="), print(tuiwatch.why())
        print("="), code.InteractiveInterpreter(globals()).runsource("tuiwatch.why()")
        print("=")
        kept = tuiwatch.why()
        assert not torch.cuda.is_initialized()
        os.environ["TUIWATCH_DISABLE"] = "1"
        tuiwatch.why()
        assert tuiwatch.why() == ""
        """,
        gpu.env(cuda=True),
    )
    statement, printed, at_prompt, unseen = job.finish().split("=\n")
    assert statement == at_prompt == printed[:-1] and (unseen, job.stderr) == ("", "")
    assert statement.count(TITLE) == 1 and "encoder" in statement and "no tensors on a GPU" in statement


def test_it_does_not_import_torch_and_survives_a_closed_stdout(script):
    job = script(
        """
        import tuiwatch
        pause(text=tuiwatch.why())
        sys.stdout.close()
        tuiwatch.why()
        """
    )
    assert "has not imported" in job.next()["text"]
    assert (job.finish(), job.stderr) == ("", "")
