"""A restart in which a new daemon takes over at once, while the old one finishes its requests.

1. The old daemon starts its command again, and passes the listening sockets. It serves on as before.
2. The new daemon checks all that it can without the state folder, and then asks for that folder.
3. The old daemon releases the folder and stops supervising. It still relays requests to engines that are awake.
4. The new daemon opens the store, adopts the engines, and says that it is ready.
5. The old daemon stops accepting, and passes on every request that has no slot. It is now *draining*.
6. The new daemon accepts. It holds a lease for each request of a draining daemon, and only then starts to schedule.

If the new daemon fails after step 3, the old process makes a new daemon from its own code, which takes over instead.
"""
