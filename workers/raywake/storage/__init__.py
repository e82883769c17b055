"""Local disks and object stores behind one path class, and the files of a run's directory."""
