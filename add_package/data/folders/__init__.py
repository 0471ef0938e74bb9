"""Folders that travel. A worker's host keeps a mirror of each, and pulls the files that it needs.

    master                                                  another host
    /home/ada/photos/cats/1.jpg  --- a path, in a pickle --> files-1/<center>/home/ada/photos/...
    FileServer                   <-- WantPieces ------------ Mirror
                                 --- Pieces --------------->

As in rsync, size and time say whether a file is current, and a hash says whether it must travel.

On the master:
shares        the folders that the program has declared
listing       a folder's files, in pages that hosts cache
sample_files  which files each sample of a data set reads
server        answers a worker's questions, with files of the listings and nothing else

Between the two:
messages      what a job says of its folders, and the questions and answers
paths         finds shared paths in a pickle, and translates them for a host and back
names         the names that Windows and macOS cannot hold

On a worker:
mirror        one host's copy of one folder
download      pulls its files, piece by piece
job_files     the mirrors of one job
guard         keeps the user's code from reading what has not arrived, or writing to a mirror
"""
