
-- A table that is published, as for change capture, cannot be updated unless it has a key.
ALTER TABLE salvor.format ADD PRIMARY KEY (identity);

-- Silence counts only from when the server, and the driver that asks, could have heard anything.
-- A standby has heard only what it has replayed, and cannot read `uptime`, which is unlogged.
CREATE OR REPLACE FUNCTION salvor.lapsed(me bigint) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    since timestamptz;
    heard_until timestamptz := now();
BEGIN
    IF pg_is_in_recovery() THEN
        heard_until := pg_last_xact_replay_timestamp();
    ELSE
        since := greatest(salvor.up_since(), (
            SELECT CASE WHEN renewed_at + lease / 2 < now() THEN now() ELSE in_touch_since END
            FROM salvor.drivers WHERE id = me
        ));
    END IF;
    RETURN ARRAY(
        SELECT id FROM salvor.drivers
        WHERE id <> me AND greatest(renewed_at, since) + lease < heard_until
    );
END $$;
