"""Where the job is, as far as the wrappers around torch's entry points need to know."""


class Gate:
    """Calls inside the outermost one, on whatever thread, pass straight through unless a probe is on."""

    in_call = False
    in_backward = False
    probing = False
