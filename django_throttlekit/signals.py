from django.dispatch import Signal

# Sent for each denial, with `request` (None outside views), `decision`, `subject` and `outcome`.
request_denied = Signal()

# Sent when a subject's use of a quota reaches a share in `notify_at`, with `policy` (its name),
# `subject`, `threshold` and `usage`. It comes from a background thread, and from one worker only.
threshold_reached = Signal()

# Sent with the arguments of `request_denied` when a subject goes over a policy's limit: by one
# worker, and not again until the wait has passed, or a minute. The login guard adds `username`.
limit_reached = Signal()
