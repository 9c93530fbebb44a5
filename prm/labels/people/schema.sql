CREATE TABLE labellers (
    name TEXT PRIMARY KEY,
    token TEXT NOT NULL UNIQUE,
    invited INTEGER NOT NULL DEFAULT 1,
    passed INTEGER  -- Null until screened.
);

CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL CHECK (kind IN ('work', 'screening', 'quality')),
    copies INTEGER NOT NULL,  -- How many people should do it; 0 when it is not on offer.
    body TEXT NOT NULL
);
CREATE INDEX tasks_on_offer ON tasks (kind, copies);

CREATE TABLE assignments (
    id INTEGER PRIMARY KEY,
    task INTEGER NOT NULL REFERENCES tasks,
    labeller TEXT NOT NULL REFERENCES labellers,
    kind TEXT NOT NULL,  -- The task's kind when it was handed out.
    state TEXT NOT NULL DEFAULT 'open' CHECK (state IN ('open', 'released', 'submitted')),
    version INTEGER NOT NULL DEFAULT 0,  -- Counts moves, so that a resent one is refused.
    touched REAL NOT NULL,
    seconds REAL NOT NULL DEFAULT 0,
    label TEXT,
    UNIQUE (task, labeller)
);
CREATE INDEX assignments_of_labeller ON assignments (labeller, state, kind);
CREATE UNIQUE INDEX one_open_each ON assignments (labeller) WHERE state = 'open';

-- The earlier labels of open assignments.
CREATE TABLE undo (
    id INTEGER PRIMARY KEY,
    assignment INTEGER NOT NULL REFERENCES assignments,
    label TEXT NOT NULL
);
