from neuroevo.reports.logs import Logs


def test_a_resume_cuts_its_own_event_files_and_no_others(tmp_path):
    theirs = [f"events.out.tfevents.1798177521.{end}" for end in ("node0", "node0.4242.0", "10.0.0.1.v2", "a.config")]
    for name in theirs:
        (tmp_path / name).write_bytes(b"theirs")
    lengths = []
    for _ in range(2):  # the second start is killed before its first checkpoint
        with Logs(tmp_path / "metrics.jsonl", lengths[0] if lengths else {}, 0) as logs:
            logs.open_events(b"settings")
            logs.events(b"saved")
            lengths.append(logs.sync())
            logs.events(b" and lost")
    with Logs(tmp_path / "metrics.jsonl", lengths[0], 0) as logs:
        logs.open_events(b"new settings")
    contents = sorted(path.read_bytes() for path in tmp_path.glob("events.*"))
    assert contents == [b"", b"new settings", b"saved", *4 * [b"theirs"]]
