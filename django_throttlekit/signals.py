from django.dispatch import Signal

# Sent for each denial, with `request` (None outside views), `decision`, `subject` and `outcome`.
request_denied = Signal()
