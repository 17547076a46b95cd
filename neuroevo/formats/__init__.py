"""Files that leave the process: archives, the policy file, NIR, C and a chip's arrays."""
