import sys

from outlast.trackers.follower import follow

follow(*sys.argv[1:])
