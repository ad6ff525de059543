-- A driver is buried only on evidence that its process has ended. In format 1 the end of its
-- heartbeat's session counted, but a driver that is cut off from the server loses that too.

LOCK TABLE salvor.drivers, salvor.lingerers;

DO $$
DECLARE
    names text := (
        SELECT string_agg(name, ', ' ORDER BY name) FROM salvor.drivers
        WHERE renewed_at + lease > now() AND (session_life IS NULL OR id IN (
            SELECT classid::bigint << 32 | objid::bigint FROM pg_locks
            WHERE locktype = 'advisory' AND objsubid = 1 AND granted
        ))
    );
BEGIN
    IF names IS NOT NULL THEN
        RAISE 'the store has format 1 and is in use by Salvor 0.1.0 (host and process: %). Stop'
            ' those processes, and open the store again to reach format 2. One that was killed'
            ' may count until its lease ends.', names;
    END IF;
END $$;

-- A process of 0.1.0 that is idle, frozen or cut off cannot be seen from here. With a generation
-- that it never had, it must call `fence` before it takes or creates a run, and that now refuses.
-- Its lease runs out, and it lingers on the runs that it had like any other silent driver.
UPDATE salvor.drivers SET generation = -1;
DROP FUNCTION salvor.beat, salvor.sweep, salvor.renew;
CREATE OR REPLACE FUNCTION salvor.fence(
    me bigint, name_ text, lease_ interval, presumption interval, generation_ integer
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'the store now has format 2, and this Salvor knows formats up to 1. Upgrade salvor-core.';
END $$;

ALTER TABLE salvor.drivers
    DROP session_life,
    DROP session_missed_at,
    ADD process text;  -- What another process on its machine can know it by.

-- The run's next position when it was taken. The driver can have begun no call from there on.
ALTER TABLE salvor.lingerers ADD next_seq integer;

CREATE FUNCTION salvor.renew(
    me bigint, name_ text, process_ text, lease_ interval, presumption interval
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO salvor.uptime VALUES (true, salvor.up_since()) ON CONFLICT DO NOTHING;
    INSERT INTO salvor.drivers AS d (id, name, process, lease, presume_dead_after)
    VALUES (me, name_, process_, lease_, presumption)
    ON CONFLICT (id) DO UPDATE SET
        renewed_at = now(),
        in_touch_since =
            CASE WHEN d.renewed_at + d.lease / 2 < now() THEN now() ELSE d.in_touch_since END;
END $$;

-- Waits for the driver's writes that have begun, and shuts out those that are still on their way.
CREATE FUNCTION salvor.fence(
    me bigint, name_ text, process_ text, lease_ interval, presumption interval, generation_ integer
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(-me);
    PERFORM salvor.renew(me, name_, process_, lease_, presumption);
    UPDATE salvor.drivers SET generation = greatest(generation, generation_) WHERE id = me;
END $$;

-- An idle worker hears only of its own queues, so each queue that gains a run is told.
CREATE OR REPLACE FUNCTION salvor.bury(dead bigint) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    queues text[];
BEGIN
    PERFORM pg_advisory_xact_lock(-dead);
    DELETE FROM salvor.drivers WHERE id = dead;
    WITH freed AS (UPDATE salvor.runs SET owner = NULL WHERE owner = dead RETURNING queue)
    SELECT array_agg(DISTINCT queue) INTO queues FROM freed;
    PERFORM salvor.hint(queue, 0) FROM unnest(queues) AS queue;
    DELETE FROM salvor.lingerers WHERE driver = dead;
END $$;

-- Buries each lapsed driver that asked to be presumed dead by now, unless it is among `running`,
-- which are known to exist. So is one that has long been silent and that no run depends on.
CREATE FUNCTION salvor.sweep(me bigint, running bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lapsed bigint[] := salvor.lapsed(me);
    dead bigint;
BEGIN
    FOR dead IN
        SELECT id FROM salvor.drivers AS d
        WHERE id = ANY (lapsed) AND id <> ALL (running) AND (
            greatest(renewed_at, salvor.up_since()) + presume_dead_after < now()
            OR renewed_at + interval '1 day' < now()
                AND NOT EXISTS (SELECT FROM salvor.runs WHERE owner = d.id)
                AND NOT EXISTS (SELECT FROM salvor.lingerers WHERE driver = d.id)
        ) FOR UPDATE SKIP LOCKED
    LOOP
        IF pg_try_advisory_xact_lock(-dead) THEN
            PERFORM salvor.bury(dead);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION salvor.heartbeat(
    me bigint, name_ text, process_ text, lease_ interval, presumption interval, running bigint[]
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM salvor.renew(me, name_, process_, lease_, presumption);
    PERFORM salvor.sweep(me, running);
    DELETE FROM salvor.receipts WHERE ticket = ANY (ARRAY(
        SELECT ticket FROM salvor.receipts WHERE at < now() - interval '1 day'
        ORDER BY at LIMIT 10000 FOR UPDATE SKIP LOCKED
    ));
END $$;

CREATE OR REPLACE FUNCTION salvor.acquire(me bigint, generation integer, id_ text, ticket_ bigint)
RETURNS SETOF salvor.runs LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    run salvor.runs;
BEGIN
    PERFORM salvor.enter(me, generation);
    -- Workers race for the same runs, and one that loses takes no lock and so syncs nothing.
    SELECT * INTO run FROM salvor.runs WHERE id = id_ AND (
        owner + 0 IS NULL OR ticket = ticket_ AND owner + 0 = me
        OR owner + 0 = ANY ((SELECT salvor.lapsed(me))::bigint[])
    ) FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    ELSIF run.owner = me THEN
        RETURN NEXT run;
        RETURN;
    ELSIF run.owner IS NOT NULL THEN
        INSERT INTO salvor.lingerers VALUES (run.key, run.owner, run.epoch, run.next_seq);
    END IF;
    RETURN QUERY UPDATE salvor.runs SET owner = me, epoch = epoch + 1, ticket = ticket_
        WHERE key = run.key RETURNING *;
END $$;
