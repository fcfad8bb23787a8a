"""The bound on a worker's decoded images."""

from functools import partial

from scheduler_service.engine.pixel_room import PixelRoom


def test_requests_wait_their_turn_and_one_alone_always_fits():
    room, entered = PixelRoom(100), []
    for number, num_bytes in enumerate((60, 50, 10, 0, 500, 10)):
        room.enter(number, num_bytes, partial(entered.append, number))
    assert entered == [0, 3]
    assert not room.leave(1)
    assert entered == [0, 3, 2]
    assert room.leave(0) and room.leave(3)
    assert entered == [0, 3, 2]
    assert room.leave(2)
    assert entered == [0, 3, 2, 4]
    assert room.leave(4)
    assert entered[-1] == 5
