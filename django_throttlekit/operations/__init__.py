"""What an operator can do. The admin and the management command are two faces of this."""
