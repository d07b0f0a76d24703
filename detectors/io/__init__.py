"""Read and write images, video and streams, and list the files of a directory."""
