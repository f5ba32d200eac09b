"""A job whose tasks do whatever they are told, including crash and hang."""

import os
import time


class ToyJob:
    def __init__(self, table=None):
        self.table = table

    def run(self, payload, context):
        action, *arguments = payload
        return getattr(self, action)(context, *arguments)

    def confirm(self):
        return True

    def close(self):
        pass

    def pid(self, context):
        return os.getpid()

    def fill(self, context, slot, text):
        context.view(slot)[: len(text)] = text

    def read(self, context, slot, size):
        return bytes(context.view(slot)[:size])

    def look_up(self, context):
        return int(self.table.sum()), self.table.flags.writeable

    def count(self, context):
        context.report("tasks", 1)

    def wait_for(self, context, path):
        while not os.path.exists(path):
            context.beat()
            time.sleep(0.01)

    def touch(self, context, path):
        open(path, "w").close()

    def raise_(self, context):
        raise KeyError("a defect")

    def die(self, context, item):
        if item in context.fatal_items:
            return context.fatal_items[item].cause
        context.working_on(item)
        os._exit(7)

    def hang(self, context):
        time.sleep(1000)
