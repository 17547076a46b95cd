"""Files that leave the process: archives, the policy file and NIR."""
