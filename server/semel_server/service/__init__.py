"""What a call goes through once it is read: access, admission, validation and routing."""
