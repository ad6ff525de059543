-- A driver is in one of three conditions. While its lease holds, its runs are its own. Once the
-- lease lapses they may be taken, but it may be frozen with a call in hand, so it lingers. With
-- evidence that its process has ended it is buried: its row goes, and its runs are free.
--
-- Advisory lock `id` is held by a driver's heartbeat session. Lock `-id` is shared by its writes.

-- Crash recovery keeps the postmaster but ends every session, and empties `uptime` until a driver
-- next renews its lease.
CREATE FUNCTION salvor.up_since() RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
DECLARE
    noted timestamptz := (SELECT since FROM salvor.uptime);
BEGIN
    IF noted IS NULL THEN
        SELECT coalesce(min(backend_start), now()) INTO noted FROM pg_stat_activity
        WHERE backend_type = 'client backend';
    END IF;
    RETURN greatest(pg_postmaster_start_time(), noted);
END $$;

-- Silence counts only from when the server, and the driver that asks, could have heard anything.
CREATE FUNCTION salvor.lapsed(me bigint) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    since timestamptz := greatest(salvor.up_since(), (
        SELECT CASE WHEN renewed_at + lease / 2 < now() THEN now() ELSE in_touch_since END
        FROM salvor.drivers WHERE id = me
    ));
BEGIN
    RETURN ARRAY(
        SELECT id FROM salvor.drivers WHERE id <> me AND greatest(renewed_at, since) + lease < now()
    );
END $$;

CREATE FUNCTION salvor.renew(me bigint, name_ text, lease_ interval, presumption interval)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO salvor.uptime VALUES (true, salvor.up_since()) ON CONFLICT DO NOTHING;
    INSERT INTO salvor.drivers AS d (id, name, lease, presume_dead_after)
    VALUES (me, name_, lease_, presumption)
    ON CONFLICT (id) DO UPDATE SET
        renewed_at = now(),
        session_missed_at = NULL,
        in_touch_since =
            CASE WHEN d.renewed_at + d.lease / 2 < now() THEN now() ELSE d.in_touch_since END;
END $$;

-- Waits for the driver's writes that have begun, and shuts out those that are still on their way.
CREATE FUNCTION salvor.fence(
    me bigint, name_ text, lease_ interval, presumption interval, generation_ integer
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(-me);
    PERFORM salvor.renew(me, name_, lease_, presumption);
    UPDATE salvor.drivers SET generation = greatest(generation, generation_) WHERE id = me;
END $$;

CREATE FUNCTION salvor.insist_on_sync() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
END $$;

-- Every write that a driver makes begins with this.
CREATE FUNCTION salvor.enter(me bigint, generation_ integer) RETURNS void LANGUAGE plpgsql
SET jit = off AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(-me), salvor.insist_on_sync();
    IF NOT EXISTS (SELECT FROM salvor.drivers WHERE id = me AND generation = generation_) THEN
        RAISE serialization_failure USING MESSAGE = 'the request is from before a lost connection';
    END IF;
END $$;

CREATE FUNCTION salvor.bury(dead bigint) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(-dead);
    DELETE FROM salvor.drivers WHERE id = dead;
    UPDATE salvor.runs SET owner = NULL WHERE owner = dead;
    IF FOUND THEN
        PERFORM salvor.hint(NULL, 0);
    END IF;
    DELETE FROM salvor.lingerers WHERE driver = dead;
END $$;

-- Buries each lapsed driver whose session ended while the server stayed up. A server that is
-- shutting down ends sessions too, so the session must be missed twice, some time apart. Returns
-- the seconds until a second look would count. `running` are known to exist, session or not.
CREATE FUNCTION salvor.sweep(me bigint, running bigint[]) RETURNS float8 LANGUAGE plpgsql AS $$
DECLARE
    lapsed bigint[] := salvor.lapsed(me);
    sessions bigint[] := ARRAY(
        SELECT classid::bigint << 32 | objid::bigint FROM pg_locks
        WHERE locktype = 'advisory' AND objsubid = 1 AND granted
    );
    d salvor.drivers;
    look_again interval;
BEGIN
    FOR d IN
        SELECT * FROM salvor.drivers
        WHERE id <> me AND (
            session_life = salvor.up_since() AND id <> ALL (sessions)
            OR id = ANY (lapsed) AND id <> ALL (running)
                AND greatest(renewed_at, salvor.up_since()) + presume_dead_after < now()
        ) FOR UPDATE SKIP LOCKED
    LOOP
        IF d.id = ANY (running) THEN
            UPDATE salvor.drivers SET session_life = NULL, session_missed_at = NULL WHERE id = d.id;
        ELSIF d.id = ANY (lapsed) AND (
            d.session_missed_at + d.lease / 10 < now()
            OR greatest(d.renewed_at, salvor.up_since()) + d.presume_dead_after < now()
        ) THEN
            IF pg_try_advisory_xact_lock(-d.id) THEN
                PERFORM salvor.bury(d.id);
            END IF;
        ELSE
            UPDATE salvor.drivers SET session_missed_at = now()
            WHERE id = d.id AND session_missed_at IS NULL;
            IF d.id = ANY (lapsed) THEN
                look_again := greatest(look_again, d.lease / 10);
            END IF;
        END IF;
    END LOOP;
    RETURN extract(epoch FROM look_again);
END $$;

-- `backend` is the process that the client believes it talks to. A pooler makes one up, and a
-- pooled session says nothing about its client.
CREATE FUNCTION salvor.beat(
    me bigint, name_ text, lease_ interval, presumption interval, backend bigint, running bigint[]
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM salvor.renew(me, name_, lease_, presumption);
    IF backend = pg_backend_pid() THEN
        PERFORM pg_advisory_lock_shared(me);
        UPDATE salvor.drivers SET session_life = salvor.up_since()
        WHERE id = me AND session_life IS DISTINCT FROM salvor.up_since();
    END IF;
    PERFORM salvor.sweep(me, running);
    DELETE FROM salvor.receipts WHERE ticket = ANY (ARRAY(
        SELECT ticket FROM salvor.receipts WHERE at < now() - interval '1 day'
        ORDER BY at LIMIT 10000 FOR UPDATE SKIP LOCKED
    ));
END $$;

