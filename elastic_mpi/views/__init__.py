"""What people read: status, explanations and the report, all made from the journal."""
