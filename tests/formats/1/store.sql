SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA salvor;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE salvor.runs (
    key bigint NOT NULL,
    owner bigint,
    ticket bigint,
    due_at bigint,
    epoch integer DEFAULT 1 NOT NULL,
    next_seq integer NOT NULL,
    unread integer DEFAULT 0 NOT NULL,
    waiting boolean NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    phase text NOT NULL COLLATE pg_catalog."C",
    labels text,
    queue text,
    summary bytea NOT NULL
)
WITH (fillfactor='80');
CREATE FUNCTION salvor.acquire(me bigint, generation integer, id_ text, ticket_ bigint) RETURNS SETOF salvor.runs
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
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
        INSERT INTO salvor.lingerers VALUES (run.key, run.owner, run.epoch);
    END IF;
    RETURN QUERY UPDATE salvor.runs SET owner = me, epoch = epoch + 1, ticket = ticket_
        WHERE key = run.key RETURNING *;
END $$;
CREATE FUNCTION salvor.append(me bigint, generation integer, commits jsonb, bytes bytea, claim_locks integer[]) RETURNS integer[]
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    verdicts integer[] := '{}';
    hints jsonb[] := '{}';
    c jsonb;
    change jsonb;
    id_ text;
    epoch_ integer;
    seq_ integer;
    mail_ integer;
    owner_ bigint;
    taken integer;
    key_ bigint;
    due bigint;
    queue_ text;
    unread_ integer;
BEGIN
    PERFORM salvor.enter(me, generation);
    IF claim_locks IS NOT NULL THEN
        PERFORM pg_advisory_xact_lock(1935764598, n) FROM unnest(claim_locks) AS n;
    END IF;
    FOR i IN 0 .. jsonb_array_length(commits) - 1 LOOP
        c := commits -> i;
        id_ := c ->> 'id';
        epoch_ := c ->> 'epoch';
        seq_ := c ->> 'seq';
        mail_ := coalesce((c ->> 'mail')::integer, 0);
        owner_ := CASE WHEN c ? 'release' THEN NULL ELSE me END;
        taken := NULL;
        key_ := NULL;
        FOR n IN 1 .. coalesce(jsonb_array_length(c -> 'claims'), 0) LOOP
            change := c -> 'claims' -> (n - 1);
            CONTINUE WHEN NOT change ?| '{expected, contradicted}';
            IF change ? 'contradicted' OR salvor.slice(bytes, change -> 'expected') IS DISTINCT FROM
                (SELECT value FROM salvor.claims WHERE key = salvor.slice(bytes, change -> 'key'))
            THEN
                taken := n;
                EXIT;
            END IF;
        END LOOP;
        IF taken IS NOT NULL THEN
            NULL;
        ELSIF epoch_ = 0 THEN
            INSERT INTO salvor.runs
                (id, owner, next_seq, phase, due_at, waiting, labels, queue, summary)
            SELECT id_, owner_, (c ->> 'next')::integer, c ->> 'phase', (c ->> 'due')::bigint,
                (c ->> 'waiting')::boolean, c ->> 'labels', c ->> 'queue',
                salvor.slice(bytes, c -> 'summary')
            WHERE mail_ = 0
            ON CONFLICT (id) DO NOTHING RETURNING key, due_at, queue INTO key_, due, queue_;
        ELSE
            UPDATE salvor.runs SET
                next_seq = (c ->> 'next')::integer,
                summary = salvor.slice(bytes, c -> 'summary'),
                owner = owner_,
                unread = 0,
                phase = coalesce(c ->> 'phase', phase),
                due_at = CASE WHEN c ? 'phase' THEN (c ->> 'due')::bigint ELSE due_at END,
                waiting = coalesce((c ->> 'waiting')::boolean, waiting)
            WHERE id = id_ AND owner + 0 = me AND epoch = epoch_ AND next_seq = seq_
                AND unread = mail_
            RETURNING key, due_at, queue INTO key_, due, queue_;
        END IF;
        IF key_ IS NULL THEN
            SELECT unread INTO unread_ FROM salvor.runs WHERE id = id_
                AND (epoch_ = 0 OR owner + 0 = me AND epoch = epoch_ AND next_seq = seq_);
            verdicts := verdicts || CASE
                WHEN epoch_ = 0 AND (FOUND OR mail_ = 0 AND taken IS NULL) THEN -1
                WHEN epoch_ > 0 AND NOT FOUND THEN -2
                WHEN taken IS NULL OR coalesce(unread_, 0) <> mail_ THEN -3
                ELSE taken
            END;
            CONTINUE;
        END IF;
        verdicts := verdicts || 0;
        IF c ? 'record' THEN
            INSERT INTO salvor.records VALUES (key_, seq_, salvor.slice(bytes, c -> 'record'));
        END IF;
        IF c ? 'labels' THEN
            INSERT INTO salvor.labels SELECT key_, unnest(string_to_array(c ->> 'labels', E'\n'));
        END IF;
        IF mail_ > 0 THEN
            DELETE FROM salvor.mail WHERE run = key_;
        END IF;
        FOR n IN 0 .. coalesce(jsonb_array_length(c -> 'claims'), 0) - 1 LOOP
            change := c -> 'claims' -> n;
            IF change -> 'value' = 'null' THEN
                DELETE FROM salvor.claims WHERE key = salvor.slice(bytes, change -> 'key');
            ELSE
                INSERT INTO salvor.claims VALUES
                    (salvor.slice(bytes, change -> 'key'), salvor.slice(bytes, change -> 'value'))
                ON CONFLICT (key) DO UPDATE SET value = excluded.value;
            END IF;
        END LOOP;
        IF owner_ IS NULL AND due IS NOT NULL THEN
            hints := hints || jsonb_build_array(queue_, due);
        END IF;
    END LOOP;
    IF hints <> '{}' THEN
        PERFORM salvor.hint(hint ->> 0, (hint ->> 1)::bigint)
        FROM (SELECT DISTINCT unnest(hints)) AS each (hint);
    END IF;
    RETURN verdicts;
END $$;
CREATE FUNCTION salvor.append_step(me bigint, epoch_ integer, seq_ integer, next_ integer, id_ text, summary_ bytea, record bytea) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    AS $$
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM salvor.insist_on_sync();
    END IF;
    WITH run AS (
        UPDATE salvor.runs SET next_seq = next_, summary = summary_
        WHERE id = id_ AND owner + 0 = me AND epoch = epoch_ AND next_seq = seq_ AND unread = 0
        RETURNING key
    ) INSERT INTO salvor.records SELECT key, seq_, record FROM run;
    RETURN FOUND;
END $$;
CREATE FUNCTION salvor.beat(me bigint, name_ text, lease_ interval, presumption interval, backend bigint, running bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION salvor.bury(dead bigint) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(-dead);
    DELETE FROM salvor.drivers WHERE id = dead;
    UPDATE salvor.runs SET owner = NULL WHERE owner = dead;
    IF FOUND THEN
        PERFORM salvor.hint(NULL, 0);
    END IF;
    DELETE FROM salvor.lingerers WHERE driver = dead;
END $$;
CREATE FUNCTION salvor.delete(me bigint, generation integer, id_ text, epoch_ integer, ticket_ bigint) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    key_ bigint;
    pairs text[];
BEGIN
    PERFORM salvor.enter(me, generation);
    DELETE FROM salvor.runs WHERE id = id_ AND owner + 0 = me AND epoch = epoch_
    RETURNING key, string_to_array(labels, E'\n') INTO key_, pairs;
    IF NOT FOUND THEN
        RETURN EXISTS (SELECT FROM salvor.receipts WHERE ticket = ticket_);
    END IF;
    INSERT INTO salvor.receipts VALUES (ticket_);
    DELETE FROM salvor.records WHERE run = key_;
    DELETE FROM salvor.mail WHERE run = key_;
    DELETE FROM salvor.lingerers WHERE run = key_;
    DELETE FROM salvor.labels WHERE label = ANY (pairs) AND run = key_;
    RETURN true;
END $$;
CREATE FUNCTION salvor.enter(me bigint, generation_ integer) RETURNS void
    LANGUAGE plpgsql
    SET jit TO 'off'
    AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(-me), salvor.insist_on_sync();
    IF NOT EXISTS (SELECT FROM salvor.drivers WHERE id = me AND generation = generation_) THEN
        RAISE serialization_failure USING MESSAGE = 'the request is from before a lost connection';
    END IF;
END $$;
CREATE FUNCTION salvor.fence(me bigint, name_ text, lease_ interval, presumption interval, generation_ integer) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(-me);
    PERFORM salvor.renew(me, name_, lease_, presumption);
    UPDATE salvor.drivers SET generation = greatest(generation, generation_) WHERE id = me;
END $$;
CREATE FUNCTION salvor.hint(queue_ text, due bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF to_regnamespace('salvor_jobs') IS NOT NULL THEN
        BEGIN
            PERFORM salvor_jobs.wake(queue_, due);
        EXCEPTION WHEN OTHERS THEN
            RAISE LOG 'salvor dropped a hint: %', SQLERRM;
        END;
    END IF;
END $$;
CREATE FUNCTION salvor.insist_on_sync() RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
END $$;
CREATE FUNCTION salvor.lapsed(me bigint) RETURNS bigint[]
    LANGUAGE plpgsql STABLE
    AS $$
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
CREATE FUNCTION salvor.post(id_ text, message bytea, ticket_ bigint) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    run salvor.runs;
BEGIN
    PERFORM salvor.insist_on_sync();
    SELECT * INTO run FROM salvor.runs WHERE id = id_ FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO salvor.receipts VALUES (ticket_) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        INSERT INTO salvor.mail VALUES (run.key, run.unread, message);
        UPDATE salvor.runs SET unread = unread + 1, due_at = 0 WHERE key = run.key;
        IF run.owner IS NULL THEN
            PERFORM salvor.hint(run.queue, 0);
        END IF;
    END IF;
    RETURN true;
END $$;
CREATE FUNCTION salvor.release(me bigint, generation integer, id_ text, epoch_ integer) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    due bigint;
    queue_ text;
BEGIN
    PERFORM salvor.enter(me, generation);
    UPDATE salvor.runs SET owner = NULL WHERE id = id_ AND owner + 0 = me AND epoch = epoch_
    RETURNING due_at, queue INTO due, queue_;
    IF due IS NOT NULL THEN
        PERFORM salvor.hint(queue_, due);
    END IF;
    DELETE FROM salvor.lingerers
    WHERE run = (SELECT key FROM salvor.runs WHERE id = id_) AND driver = me AND epoch = epoch_;
END $$;
CREATE FUNCTION salvor.renew(me bigint, name_ text, lease_ interval, presumption interval) RETURNS void
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION salvor.slice(bytes bytea, span jsonb) RETURNS bytea
    LANGUAGE sql IMMUTABLE
    AS $$
    SELECT substr(bytes, (span ->> 0)::integer, (span ->> 1)::integer)
$$;
CREATE FUNCTION salvor.sweep(me bigint, running bigint[]) RETURNS double precision
    LANGUAGE plpgsql
    AS $$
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
CREATE FUNCTION salvor.up_since() RETURNS timestamp with time zone
    LANGUAGE plpgsql STABLE
    AS $$
DECLARE
    noted timestamptz := (SELECT since FROM salvor.uptime);
BEGIN
    IF noted IS NULL THEN
        SELECT coalesce(min(backend_start), now()) INTO noted FROM pg_stat_activity
        WHERE backend_type = 'client backend';
    END IF;
    RETURN greatest(pg_postmaster_start_time(), noted);
END $$;
CREATE TABLE salvor.claims (
    key bytea NOT NULL,
    value bytea NOT NULL
);
CREATE TABLE salvor.documents (
    key bytea NOT NULL,
    body bytea NOT NULL
);
CREATE TABLE salvor.drivers (
    id bigint NOT NULL,
    name text NOT NULL,
    generation integer DEFAULT 0 NOT NULL,
    lease interval NOT NULL,
    presume_dead_after interval,
    renewed_at timestamp with time zone DEFAULT now() NOT NULL,
    in_touch_since timestamp with time zone DEFAULT '-infinity'::timestamp with time zone NOT NULL,
    session_life timestamp with time zone,
    session_missed_at timestamp with time zone
);
CREATE TABLE salvor.format (
    version integer NOT NULL,
    identity text NOT NULL
);
CREATE TABLE salvor.labels (
    run bigint NOT NULL,
    label text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE salvor.lingerers (
    run bigint NOT NULL,
    driver bigint NOT NULL,
    epoch integer NOT NULL
);
CREATE TABLE salvor.mail (
    run bigint NOT NULL,
    place integer NOT NULL,
    body bytea NOT NULL
);
CREATE TABLE salvor.receipts (
    ticket bigint NOT NULL,
    at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE salvor.records (
    run bigint NOT NULL,
    seq integer NOT NULL,
    body bytea NOT NULL
);
ALTER TABLE ONLY salvor.records ALTER COLUMN body SET STORAGE EXTERNAL;
ALTER TABLE salvor.runs ALTER COLUMN key ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME salvor.runs_key_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE UNLOGGED TABLE salvor.uptime (
    single boolean NOT NULL,
    since timestamp with time zone NOT NULL
);
INSERT INTO salvor.claims VALUES ('\x63616c6c3a7368613235363a36353435366335353133336564653234313336336639653066306634353431643636636239343733623962636334313064366133346430613033393536633332', '\x017d92410e02310845efe2be092d4c4bbd0d948e71a34933b3f7387a0e6fe24964a2c6b891150910f89ff791ff4b20a5128d99ab222289804698c0985acb00b5956e3a6bed3d5b2c248c927341063240c604bef66b831e0fbb7d84bfe1fdc3faf0a3c467dffcde6f8fcb753b7bacce8279b112ca9c1206436961aa90436d1d43e346a6aa19cc0d7ac94ce4c922cbba3dd5ce2727f909');
INSERT INTO salvor.claims VALUES ('\x63616c6c3a7368613235363a36656233333631363164666466396366313133343233363635643034376265323938646234663634663664623732373733656563363534656464383662643364', '\x017d924d0e02310885efe2be495b68cb781b7e5ae34693c9ccdee3e839bc892791891ae346562440e03dbe8ffc5f027bcba8ad2aa49e9011d10a3462368e64950c083b41d586327219da041a20b18c3e8ab5e86bbf36c8f1b0dba7f837bc7fb63efb51e2b36f7eefb7c7e5ba9d3dafce82797142e091330403d650a658c3a41d8292a289488de606bd6466f264e165dd9e6ae79393fc04');
INSERT INTO salvor.claims VALUES ('\x61667465723a66633639336262322d313939312d356565332d393939342d316532383661643331303137', '\x66353466373231372d323266342d356462392d626466642d623438366237633833623139');
INSERT INTO salvor.claims VALUES ('\x63616c6c3a7368613235363a62623838626362656532353866353436303337313266316436373231626534363332646238636337643930396664383566643966323337306130636131653330', '\x015592410a433108444f14d0a8f9e634c5c408ddb4507eee5fdbf2175db91a66c63757fdff0556000d8519e215dc68e012ee588f43b575ef68ea1a3d689930bb8d8a5390460049a853da5e6ff86179eda4e9e9e91316988cd220acc8222e3ab81763c156d5962aa4fa1b14f39e76ee0f95fbe3e6cf3d72c56f');
INSERT INTO salvor.claims VALUES ('\x63616c6c3a7368613235363a37646339343530633365323833376636323535393332333663363336323830386365316538356236636639366433316133663234393039343734326163346564', '\x015592bb0dc3300c4477492f802625521a8794c8204d8ac002d264f708365c7880c37dde5df5ef0f0cb2225299237ba1e21abd3514a04d020998a53bf70d3dbae270c23066a36cca002ab66caf194e2c9fb9688ee559d19d5bb4c43a5a2aa3d6646423319aaa01b0e558ea23e8295d97dae701e6eb7deeaff7f3f1fb03');
INSERT INTO salvor.claims VALUES ('\x63616c6c3a7368613235363a65356635303036623538636662643065663665626433623438303566346533653265663963396335663734346633376563353366653762383836653336313265', '\x0155923b0e02310c44ef421fc989edc439cefa1344438136120d772722da82038ce6f3e6aaffff40b71ce4acead28630583719a851338dd672c811b99205656c3e504c44a566ed8c05106cd95e336c2cafb968faf23c6a17202d098a52e2c23d75ab92aa9b28221785557107ddd275a973fec0bcc3e6f978de6f9f2f');
INSERT INTO salvor.documents VALUES ('\x6167656e743a7368613235363a393639393732303633636437623536383038653362613362633766653539383132633534653964343933646232643739333466663436653031363339336462393a37396563326565376137646534373261', '\x014553410ec3200cfb0b2fd8619ab47d659a1083b4432a1441aa6eaafaf73a6b2957431cc7711605172263704981a30e2722de4bc17b723dfd9f54305fddc2b75b2d181425d436a0dad89019ea35fb40583b42ea8eefe8569314a032656f7dec2b55f98139e894e12dc4ef6c221bd5cf97d4a2798dffb9bbebe57e3ba36c3f86413cce51dbc16346f5e03c915c8d1db33bb8c1d799a1002ec40c05009675dd00');
INSERT INTO salvor.documents VALUES ('\x67726170683a7368613235363a36353830646662383034633337333661373936373639636139663665643138623537323432303035623933663738303062653835333161656266636235386531', '\x018d54cb6ec23010fc9528e71e421c128c547aec5754c8761c684962cb2694aaeabf77fc20245454dcacd53e3cb3338b66f54e023764d318d521cc50745478702f9918e588b68cfbd55b05b1c424712fa957fd98640fef5ae3ef4e82b19fb8349845012fcc0eba735484bf1de0367ca951ad4bd1ecab55d80e50715503ef771a133c794fe989b58323118c6907dc0bd801fbc04198a4b7cc3a63a41d3b6f4165703e2692a8d4cfbd7402ee93cd7392a750cf38c87338fb899fe1078e0c0b35c00ed3326e582ff6730882d98832ba30f21b868f13e559c3f016c640f905207e966461422c8ebc3f527c3420e9673438f6fd00c0b8ca7f30764ccf01deecc80edcdff42b8cab0adf708a6e977e876a88001da2968d6c0628c483b1b8101ddb9ea4f164ad17cef5b88f6230c659245de751114e840a795831b6dfd919013be6bd35d11ad3da2830bf0d13a0a38bb4bc28611f0da7a5af2a51fdcbac174e8dbf8bd3662e7473f96949699567251175c597e52a5b49c219e1a26ae492ae16b9581692d6052535cfeb8a92a2698a52668b92b810051cafc2b8d5bf44fc02');
INSERT INTO salvor.documents VALUES ('\x6167656e743a7368613235363a373732323635653337633534653239663731326366373461643939396638633032613032333835383665386365313735346639653731646530653933376633303a39326538616330333232666232613635', '\x0175945d4ec5201085b7d2b000a38931f1eec0577d360d856983022503e46accddfb3dd3d236febd4e8139f39d33fd52a0100b069714581ab122c25e2e0cd54eb47c52417ff447f856d45283a284bb4761c37854ce50df171708b623a4b61d47b72d49012a9b4f19e6062dcd13cf89b83812692a9b9917b35a3a1d704dc44afc942572c20e8bb39e7bdd533c0f6f420aa7123be3e2b469cd9f901e7a74094948be50299e3a576e2046f8a02d36c95236ecd24a443dd358a3ed74ec66b6c472f4b7154b9afe9bc334d67878d4d5a3f3ddae759f0934e47999fb7bffa792bb58c3b0b66e28726199eb2789f589bf48b455e76518640070c4caed67b26fc2fdede3c3fe63309ef85d7c3ac7de788731d4a97025c10f6f6c23096aa3f619e50ca0d025ee5d2e57');
INSERT INTO salvor.documents VALUES ('\x6167656e743a7368613235363a313763343639306137626132393662613736636132333562366461666363336532613436306237633437363566346565393232383163393736333261373431323a66363464313939326331653339303861', '\x014553ed0e8320107b171e6071d947325f6559880334248217c4b8c5f8eeeb0d90bf55aebdb6b709b8e02316e71668d3e344d87b7ef05ef460fe9f84eb3eb2962f59cd181411de56a0d8589115ea65b4ce20769454e7dfc1569ae4a0928255d60f4c9bf22013a4c334d15eb8ea39c78a9e6fa78637fa428293141002b64cb4bc1f689e2f2681ca722747c8d7e6713f3aaf3a22f6554cab976ab4b043b4312c860f4c4d41e7e998d877e30c783631422c806ddf7f');
INSERT INTO salvor.drivers VALUES (3030087205931501130, 'host:1', 1, '00:00:02', '00:00:02', '2027-01-02 12:57:12.149007+00', '-infinity', '2027-01-02 12:57:12.101324+00', NULL);
INSERT INTO salvor.format VALUES (1, '96d40fae81f5f847');
INSERT INTO salvor.labels VALUES (1, '["desk","eu"]');
INSERT INTO salvor.labels VALUES (2, '["desk","eu"]');
INSERT INTO salvor.records VALUES (1, 0, '\x803947fe8393279ebdb057a2acaa36ebf8f21a7534901f304d9782f1e150572201a5944b4e43310c45b7e4c4893f5d009b601427b684a85a24e888cd93a0d707882726641839b9fe1cdfc7c42a4c89e0eb4cd9c3451c1e7381d664669fdeef124aaa9c81b00fb64a02e2680dad73785549b9d7e23a8ae2b03c58b14414724884eb4a6722731097b7d396f27fff3bb17acfeedc7878e1dc56e1471e4255608409948e8cd45889497bd3201f49ac722e19a09a62b000984bc5d4dca25b154fdf7a3b15cecdfcfcd997e1afcfb328bf2de1dbe5e5e9b22c681f4961029f8de00ec4494bf481104192c31d53ae969ae58c442ee69e5af5280e45d01cbca7036616761b35b3da85cdc3f53c7e3bd98adb5c6bbac7cf1707a0adf01db53fb76187ecce18ee90f5eb6d3ac224ed03');
INSERT INTO salvor.records VALUES (1, 4, '\xd8c4182cfc6f99217ec461a83b2888c77149f106c82cc7e7dc328a1b4420d8aa018b3634b7b430373334334000246b71fa0d686f2e30b480892dbf2825b508685a223881c1784920e72b0123df1066ad31d83f6ef93929f02c06cb9da06083e62660aa86fa1f681e2800503404c3f224920e43741d58820ca41c1e6878e315115ca4fbd01c1eb2c9f9a5c06c000c5e00');
INSERT INTO salvor.records VALUES (1, 8, '\x98ae36e1d7ba48434e25187427c7a4c633726ebf515f089cf197521b24c5e7b00195544d6bc3300cfd2b21bf20761cdb196c870d7aed65b752a822dbeba04b4aca56f6ef272bcec7580a5d0e814496e4f7f4f476c2d4d668a18bf959b4bd898dfa7e105b24b6ae77bea76ac0021bbf9a78fd9c862fc7b686f16cba939b566cdcce485bda264149037eaa170988092f5dfbe5fbb791e1e940dc802431d6d5f5e8dbece84f2e83407466679264261eb2439b3d3d66f2406c5cdfdbd6f7241dde5dc12d98ff349a7895a9fe1c1da7b30833c25dfedc438bc75720f5a41d85b890f9a5a3859ac0a4c3373a2da32b9d706082cc6903747bb7a579b2d4ee1cc2c067aa127defb23d7bb6c50807bbcf681b92c1fe72458ad2f0c869f23888d590e0d0aa6d72edbfc6e97c8d3e2883dafa0a422582ac4ba86a57480f8dada0c12ad4b626f5ead23aa097f518c08ae0bcb38a15cdc323034c932268f33d99e31516cff04db917ecd8de7057ec9759ff81506a838d02634bb02a94411ba8a4f2da6a87683458a842a9907e0a6c0a09a5543228445dc8c2f842cc1066b52708039ff74210090265ed7f00');
INSERT INTO salvor.records VALUES (1, 24, '\xa256e447913a78088ccc2733759c839da810f3aedf3778825bc774ddbef91e4e018b3634b7b430373334334000ecd682fc96585050945f9608d29c975f028c85c2d24cb0ab41a9213317e83aab92a2d2541d625c58949a569a97629588ecc4fca294d422a0e18970c71a99c09d0bd1009201267ea5d85800');
INSERT INTO salvor.records VALUES (1, 25, '\x9ad6cffddaf16e90e7d46a558eab76be69645441e062f62f1ffb38d90e6d13ed018b3634b7b430373334334000246b71fa2d29335dc9ca10a1071b0b18fa4529a945409b1281ee8026cac32b1f35ac80bbc5c804e82a605a5682870334884021090d8882c44aa0f6e2e47c70ba4c8e36880569876942cdd7406d30b95800');
INSERT INTO salvor.records VALUES (1, 28, '\x264bc376ee93d4ef4b28a9ba445bdd24787e35aedac2c969c44322ee698536bb018b3634b7b430373334334000ecd682fc96585050945f9608d29c975f028c85c2d24cb0ab41a9213317e83aab92a2d2541d625c58949a569a97629584ecc4fca294d422a0e14970c71a59c09d0bd1009231d033548a8d0500');
INSERT INTO salvor.records VALUES (1, 29, '\xb706d59bcf2dc1f9c8ded776f4cbc668afda4cfad03cbb67f93fc9914b749365018b3634b7b430373334334000246b71fa2d29335dc9ca10a1071b0b18fa4529a945409b9280ee8026cac32b1f35ac80bbc5c802e82a033d432578384083081492d0802848ac046a2f4ece07a7cbe468c35890769826d47c0dd48624879c9d612501c86068ce05e620a815c990c026a0de105d3d38e2301d0c350d2c0b8b5624ffa4402c0b2e2d2e48051621d064034985c5c0c49d9b088c2da02fb281ce04865d7a22388aa12e05aa06254c48be72cf57c8cfb3078a9425e69402d30c30eb93162f8998f142aa1198511b0b4c5600');
INSERT INTO salvor.records VALUES (1, 37, '\x5db635b93a25be3cbf7c781db566a0d71f82ec95accf05ac16029480a5160a11016d53cb0a83400cfca2c2be4c76fd8cd2537b5a375928452a5af1f79bf551a518720b9964869987c6e01134a8bde4ec9587b1dd1835059078781dd162d7f5efe2f8fad38f2cd8537cca190b3ba5956d1165e54427840fe3d96c7f795ac64ba20c5e9496be2955cf7d5ff07e7139a854f636abb6f2f879d45823651f6cc3594363d9654f19d138e52107c815b349d6dbe4634cce681588816ce4901256940478d6d469d1f20b');
INSERT INTO salvor.records VALUES (1, 42, '\x344df7018c8c887ceb181e78b1f9c062477111ab65f13645c221ff642b11cb5c018594410ec2201045af32f10425d156bd864b1786968925da8150f0fc0e2dd4da58cb8a304380bcf7b98aea74ac4a51169fc1c7ae09b8619ca1789b6cd020dddc9e828b599f8ee79be220a99b0f8eb8f7bf38df0c05676301fe3091df8b55f6bff74d8812bd0839311ad23102bc3cb4b5d98154eef35a74698c021978ea1782a6da045280ea8e679004c1f69ebb3aa89da4a605c70f4005de70d1f8161d34724ce3f2c79b4bb78b0418eb1b');
INSERT INTO salvor.records VALUES (2, 0, '\xc2914469a4e2c0b01a4cbc35aceb1d83ebcb7ee0f8223ddf969a3c114622bd7e01b557c96e1b4710fd1582670be87d21e0044800e7161fe29b20c8bd548b82a81966a8b161e492cfb1bfc37fe22f7175cfca70a848b0a583204daff5aadeabd797545ba3155564fac163178918212181726610a77f8623acb25633a27888da4b658801ee1df7412790d65016a4001b85e5d1b3a82d17290905842a9e3f59bc0826a27ad8f457fed1fd36da426000dae908423397034f757307f13a35f57dbeba0b77c8d21dc41bfc5840c4882eaf701e4eb8ee1380502f6a8f9286c4e40d11816bae9cb64a2b1b9c4d0a22355e6a261821d25b9eb421c483919c3af029786980e2b62825d7855356709718e31791bb70212d51173600bf082688e8bd5724e66b3c6c9bbabdd966e2ac375c60404ba2f8132e36140b9eb0731e7625d1110e7798256833923b14d4429cf513efde56fbdb2a8bf05894422b02580a3a10a5a91529444e52528625004e99f4d479044529301e803a09490011867b2010e8026b32f1fab461be3371ded4bb78aae5795eafdba89fc72b16a896a78f647b540f469a21445d96469a85ba454d3c62f359c9403adfe7524419692234991b08faf49fcffbac5153e978ce69b443d37b2cd8ff8587be0c3cebe747a85f16493620a99f84e4092e19c9dfebea033428265d0b18eb2ab7e8be0796c6f7710bd56a0bbbb87209f57eb5c79eb9a29bd5fb6af5cbeb157b8f54ff98c9d2606f2be682963bfd39eb1da7955e4687f6311b2eb572b9fead7155d8be73d8de7a13e1b263581f6aecf86392fbc9674e9a8f2e9c14baea46f7f4c665aabfc586537ae11393dd35bc7e976ccc0e6ff7507c5b0ea7e3cf8615288e6c1b8e62f2d00aad33e3178768195af47565ef536717011538091d9401e992a48959eea48d8481f3463a1f64b2c6627b55dc4487bf0c84e40c4d11a21188e989c26068d33dcfe56bef3ee1da43a88bff0a97e46abeea392170a583174e1bee8c483c29ed2413a08c8a2168e58c93898b801f69f084398e0d2b891014614463679e4298aabd0fa1c3f3a921d03e846ed5198175fb7d537f70d99154f5035abbbfdbdb6285b2c5bcbdcf9de3a169e1d5a4c4e76d4f03a9ade2c695087adf3357d24e9b991825a55b30077ab8e5598df6b737a8bf935d5afa0b8de7a8df7856e7c7bf7ef9f6efe77c5469102cb7f1a176cff0eef192c8053f3d698ec9304431f38db9de5f006bbf84350ac610a659c4fab8227e12d6f92acb589b82f5ac787b279e31a93af9f92fd6c7b5bb8c75b7e19c9a8ff6de49274767b230ff8873e3fbe0f4c2fd6ee7b8183b51feab3da096a232f58a5c1e3b077c43dd3b74c208cb1daa1552efc69597440f46369d63ebfaa35ed5d5aff80549da62eb4077f2c31c78ee16a7a9bdc2d7cb77');
INSERT INTO salvor.records VALUES (3, 0, '\xc7cc7fc9621082901b9c0b1e2ba8b6e2c31959842518f0b48e1a933f0de3e34b01a5934d4a04410c854f2424a9aefcf41ddc882b5d48572a0532ea4206bcbee9769a199ad919b2cd4b785fde2b8aa930325c2bd73e1d3298567d9ddf7a8cc3ab8a10718d225ea7201b82e443a6a59bd950075a808a56e5500f943a0d0bc11e10566414c8fb523463b9f2ce93b63df3e5f8ff8acf46a18b43211a8d16aeb76e9cdffd14e90ba62d97e7f78ff83eed487eae915ea9eea1267900cc7e0698b77ef91b784c684750ebdc9e96cfdc7d3fed54205aa43bd45594811965346deaa544abbd506f5d9b113a8aa0b0129a163537271c9cc21b564a9abf');
INSERT INTO salvor.records VALUES (3, 3, '\xef57e8bbe009d581f3f3fb94fbea0345173cf71735d2ea4eb4f98796a6e988e4018b3634b7b430373334334000a0b5b81220ae148794ae0ce20d906c055a0a4d5a79f9c07485257901fd83a2db1049b7523230490323c5d40098daf38b52528b80ce4eca4c07f9056a6c516a5a691e305430d32dbac146c806430d3325c6a0585000032d06650090df60392017c8a65eda474d8686200fa3a65d5378e235c2997ab16b032524507957ec5f900a2e0e21654929a8b83002273394d210280b0c166009a3141b0b00');
INSERT INTO salvor.records VALUES (3, 6, '\xf0abcd94696e10ae9a56e1eb5bdee6bf166f085f3c4594af219589e9cc3e0826014553cb12c2200cfc15862f680fb6fa1d1e1d664adbe8a015181e5efc79375228271e61b3d96c6efd78398f433f74c742da6b8e9ee0efbda6225184f26fcd503e384f211982605fa93dce6c7eec77f7ccc840da72ceea82f6165330f621b915ec7fc365c3f30d45350fbaf9c97522f0856103e312a337945561db9da8602239b140323105ba67bb4e88fee82d1fcd66a20b8605ec4f1de6c8859502e067035a4d9ef2fbcf13d32695fa01');
INSERT INTO salvor.records VALUES (3, 7, '\x5ded32cad1d8cdf6b054fde8a7b4ff7856868c99429c37d0b015f5bb5e48e77d0185944d0e82301085af32695c124217fcc80d3c8331506d8146a0c9b4b0f1f24e41104c88dd36d379ef9b37bdf2f49ca5094fa2efa1b6bbed2057541b859c1d28f2b6ff6bda0cc8cb312815b23c5e6465ab2e54d5d04baff7b7e721eaa2b0a21d0d160ad1d0ab2f269c23268e26ca89815d2e1c0e2a604fda5d02a0fb51b4fa132442d5293b876286069541f0aca09c2595208db2d01b079d708f06b4b360298f9dc8e1144e8e72b878e0601b33b412ee0a044c5dc03ad47d1d404de5315b93986d7cee3fa90df7db1b');
INSERT INTO salvor.records VALUES (4, 0, '\x6a0a8b3ef96801d29b50faa6780d396dd806869413c63065b78d604bc0a1ce1501a593c14e04310886dfc5bb09d04e29f30e5e8c273d180a34eb414f26bebeccec6e269978b3e1d226c05f3efe3764e9dcb0c171b2edf3c98339aaafef778f795a5569224cd08a398fa575e8518696613c63918e644b0df12ac507394ba973d61680ad6c4f92fab268da72e39d92f63eeb4dfc7f8baf2c6114c1ca1e95498f693c5c3ef2725b7abb68bae34ae2e770f206f3ee65e247c08c1780758fd76bc253b23af3d9f2ee26f9cc2e7f9b3ca2a04b65f7b0c508fa0403559c557558732bd1a3da28a8e2d329ff82bc74648aa1613d0bef342921fe02');
INSERT INTO salvor.records VALUES (4, 3, '\x13a262632134bc4eccd94a1c3b19f505955ac70d7f89ab7d3ebe861b1989638f018b3634b7b430373334334000a0b5b812208114979f07720d2c0581131d72ea31004ac2924f2e904d30e1a4e6a5c4979416e501d5e24f38a8716808cc1b68116f0a8f79239c518f5d1b281682508a18e45856027919188e00');
INSERT INTO salvor.records VALUES (5, 0, '\x6740fd76dc476416a0598632ddd754adc1099e979da29174d0f769e50d44c14d01a554bb4e04310cfca2956c27b6e3fd071a4405c5290f079a6b28e0f771f60e9db4a22372115971c68f19bfa15a514181c709d8e79306eb8cf4226476b1d41a6d68861bbba7cdccf2864e45ea4808a881793cbff85710325acae1788feb65f83c51ddc44c0924f5a18da540f1d46a6a5da7b315a4ced96d644ba3d1504b79ce2c0e2869b92cb0e2d390f5e24be477e0ecf7e2fffbf9aee69ddcb5eaf0ac541fdd0c157caec6df65d33f6ae8eb36cbefc72e5874f8dd06a41b60d80bc07ed8eb2de029a67d9ef08abb2e7f54740d94bfd744e3046ebd78ae19cc0a4c64e986de8d2b8f0a65921336c15e8b22a791414769d14fcd0c871a171f2868f003');
INSERT INTO salvor.records VALUES (5, 3, '\x05a16b9194655deb084c1f7a6d0983a81908cccc39cb09742e09cd6d2623d108018b3634b7b430373334334000a0b5b81220811457529e0fb4119682c0890e39f518022561c92717c826987052f352e24b4a8bf2806af1271cd4383404e60db4883785c7bc11cea8c7ae0d140b4128450c722c2b81bc0c0c4700');
INSERT INTO salvor.records VALUES (6, 0, '\x89cccd56d79edd0bd2dc827aeb11bde2d16ad9e9b03375846bcabff552f077a301a594cb4ec3301045ffa56b407ec5136789c40f2056a02af2634223286591aafd7cee388d2c754be48ded893c73e6def9d0147af2daabf6e1d9d73b0f02d5cf32169eeea41a7c086494b7b950ea7caf7ab629da9469e22ef4dae4ce71282ed8924ca160dd3439cf4a7b2b4701f9a573f9e405e4e18c781d9bc4d786ca19eafe4500142fbbad53edfe0240e3321f19ca820f0a62e512052363785ec4847a6b11c38dcc7f331f287036cc14a9b023131beadd61c6e6e6a87c88b0dedae64b1b13a2946d50187a541aeb4da9a1aef7f587e74ae6e59a99cba6ae98f3e92c36078c959c80fbc22c92a6574e0fbbeff9384bc8930282d3369aea7ebfff03');
INSERT INTO salvor.records VALUES (7, 0, '\xeb50f608ee6e3d753a736b10f370da40c3fbd163315fb0f09510b169831329b9018b3634b7b430373334334000a0b56e39f9e54168f9300d2806d455008c1b5042839b0c0a0fa04900');
INSERT INTO salvor.records VALUES (7, 1, '\xe9f483bb2103bf2f84933c7d8bdeee7b253ff2dc94032af960eb68e10ef1c804014553410ec2300cfbcbce4c4a5368d7ddf801024e7040158b605a3baab5e5fda4d3c6a21c13c576ecbbd0a6d14a28d88acf9eedd87dfce6ea42ec6b5d6660529abd42d91c84d1288d445033d2934dcff73104d7af4a2c9e1a28b0f90a994b8e8138358b521d0bec389f0c0501750da206bc02b473df56ec8fc81ff7b66ad39469570d9c3bde48bda78947fe268b8e28f4e3abb0fa01');
INSERT INTO salvor.records VALUES (7, 4, '\x2984c40a7294354afb3379404a20a8082befbef21940da44e8c4945e6328d5cd018b3634b7b430373334334000a0b5c199e97989404b935333c1a91ae431681249cf071a5a905899930f0c1e7060008d0100');
INSERT INTO salvor.records VALUES (8, 0, '\xa701c3352cfe04127f276ec1e279b039062b82cd3a336965d09f03338304b74b018b3634b7b430373334334000a0b56e39f9e54168f9300d2806d455905889305529253539079cc580660100');
INSERT INTO salvor.records VALUES (8, 1, '\xb3bb3160e865e89bb6fc3671b51e553e36b243eafdb53e9a203ead3a63115921018b3634b7b430373334334000ecd682fc96585050945f9608d29c975f028c85c2d24cb0ab41a9213317e83aab92a2d2541d625c58949a569a976295929a9c03c9a30897e617a5a41601ed80cbc19c6e08773b4437c80700');
INSERT INTO salvor.records VALUES (8, 2, '\x75449ad9d62f8cb9ad8491d6d6c71477b0509073d8aa65452b7175c838475819018b3634b7b430373334334000246b71fa2d3ebe3831a72cbf283eb5a828bf08647c624909d01125c02034045a5a0c9328292a4dd551ca066616a08d1989792939a9454057e5a61643c21fec188584a2d4b4d2bc940485b4c4cc9cd4142b8594d4e41c70d685c79821d0b500');
INSERT INTO salvor.records VALUES (8, 3, '\xed50e934c0d49b3a92004142bcf9cde4fbcf96b6a7ac55ea688bb774a201573c018b3634b7b430373334334000a0b5c1a5c505a9c0f40df553621ad0754a5646b0f02d06c6416ea29255495169aa8e52363027008d4b4bcccc292d02390725e215128a52d34af3521214400a5253ac145252937320d952a92c31a7141c09892525402f940023c0106e6046625e4a0ed05e609a4b2d86c416d8e9784cac057a0900');
INSERT INTO salvor.records VALUES (9, 0, '\x6290bc3ea6f5203f3917bfa1c79b43bd91eafb7532039a688ac2822c901f96b5018b3634b7b430373334334000a0b56e39f9e54168f9300d2806d45590588930552907982241e60000');
INSERT INTO salvor.records VALUES (9, 1, '\x8f08ce457f6f18eff429a65a4fdaac97ec7b29acdce289e2f341e0ef33fa618b018b3634b7b430373334334000ecd682fc96585050945f9608d29c975f028c85c2d24cb0ab41a9213317e83aab92a2d2541d625c58949a569a976295034cd2c8aecc2f4a492d029a0f168739d910ee66882e90cb01');
INSERT INTO salvor.records VALUES (9, 2, '\x3f05d6ef04377dc6fd8777b191d52f5046a6e8770b8ec404e6dc659949474101018b3634b7b430373334334000246b3df35cf24b934a203e4b2d2aca2f02ea73cecfcb03da0f8c2157908895424946aa420e30a329a414e5171480dc08b1c910680100');
INSERT INTO salvor.records VALUES (9, 3, '\x5f4b768e854890d4e1102f31709f39881a929fabe27d60d123ae6d985dea8715018b3634b7b430373334334000246b3df35cf24b934a203e4b2d2aca2f02ea73cecfcb03da0f8c2157908895424946aa420e30a329a414e51714a4a6582b14a502d36372664eaa42516266716a8a827f30546d5e3e58b22845213513a8af48a13cb112e84ab0cb0c810e0200');
INSERT INTO salvor.records VALUES (9, 4, '\xdb076df7c967e298cb50d6b763655264f026a5b5fb7c81a0cea354723ad4d84d018b3634b7b430373334334000a0b541a5798e49897929f9e0dc03f2163c32f3f21572f2f3d2538b14ca81710d729052691e3025e6e700d37f3cc44540dbc05619c2ed2a4a4d2bcd4b51aa055a0900');
INSERT INTO salvor.records VALUES (10, 0, '\x9579c86afcf0c478ec4cb161f3ba170b10003865cc38bf0ea22d7dc71f86ee31018b3634b7b430373334334000a0b56e39f9e54168f9300d2806d4559058893055292fb51c640c00');
INSERT INTO salvor.records VALUES (11, 0, '\x9a5b8b6635f646b655c361eeec564b7b1f51c79acd19a7a7933a8c34368e5eb0018b3634b7b430373334334000a0b56e39f9e54168f9300d2806d4559058893015189fa5c9d9ba0589c01402340d00');
INSERT INTO salvor.records VALUES (12, 0, '\xe2ae8fa39df1cd5dc28f5cf76b2d3d54e4bbe53e3e9b0f5c9a4f32e377da5c2f018b3634b7b430373334334000a0b56e39f9e54168f9300d2806d4559058893015189fa5c9d9baa5790589c03402340f00');
INSERT INTO salvor.records VALUES (13, 0, '\xebf8666c988cd141c6a4a60759de4b36ec093041a0878c245c5d339715f18e2001a594bd4ec5300c85df851d2976d238e93bb02026182ac771e00e17dda1e8f2f838fda152c54695a56ed2d8c7dff11b504e1421bae3b16b9f4f1e34a93ee7a96a3ba10a242166c75418732c4c5118fd5062e526e2153944576c13c5a105d58c984032458f4c01d0f22b5ff55d6753de9cc1dfd3813874c47bc8cabed9f7b5c13db0f7ea88dc4da269be5cd5d83227d46dbb956c399beb3b4e56f152c6b869f3dfdcc71643859c51407d76890fb11f3e2ef6b2794af876b3be6dadbe1fa3a2d3b20f0ba44707b65e9c1b97f5ba1e783218ce00f473bb0baf76cfdf5344d543cd816a5519045d6a4e1c33b4c05c2456eb4ed220c503e7da2a5256a02101a1165649cb8fd7a9f63b728c93386c18a1d1f303');
INSERT INTO salvor.records VALUES (11, 1, '\x38e3f59108bb2063d1c83eb5966c991177ffc178f769f809bc9d75b3d611a56e018b3634b7b430373334334000ecd682fc96585050945f9608d29c975f028c85c2d24cb0ab41a9213317e83aab92a2d2541d625c58949a569a9762555c529a9cad5b90084c62486ecd2f4a492d027903210b73be21dcfd101340be0000');
INSERT INTO salvor.records VALUES (12, 1, '\xcc1eb6240bc5217cb92a88f4d6ffa14e6bc5b431be89058756eeb4fa44f49dc4018b3634b7b430373334334000ecd682fc96585050945f9608d29c975f028c85c2d24cb0ab41a9213317e83aab92a2d2541d625c58949a569a9762555c529a9cad5b9a5790084c6448aecd2f4a492d027904591ee60543b81f20a6807c0200');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (3, NULL, NULL, NULL, 1, 11, 0, true, '3cea86d2-26bc-5a7c-9992-4e95f56a0283', 'suspended', NULL, NULL, '\x5b2273757370656e646564222c66616c73652c312c2235646564333263616431643863646636623035346664653861376234666637383536383638633939343239633337643062303135663562623565343865373764222c313739383736313630303030303030303030302c31302c352c302e302c312c312c6e756c6c2c313739383736313630303030303030303030302c226167656e74222c227368613235363a37373232363565333763353465323966373132636637346164393939663863303261303233383538366538636531373534663965373164653065393337663330222c22636c65726b222c6e756c6c2c6e756c6c2c305d');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (4, NULL, NULL, NULL, 1, 5, 0, false, 'fc693bb2-1991-5ee3-9994-1e286ad31017', 'completed', NULL, NULL, '\x5b22636f6d706c65746564222c66616c73652c312c2231336132363236333231333462633465636364393461316333623139663530353935356163373064376638396162376433656265383631623139383936333866222c313739383736313630303030303030303030302c31302c352c302e302c312c302c6e756c6c2c313739383736313630303030303030303030302c226167656e74222c227368613235363a39363939373230363363643762353638303865336261336263376665353938313263353465396434393364623264373933346666343665303136333933646239222c2263686174222c6e756c6c2c6e756c6c2c305d');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (5, NULL, NULL, NULL, 1, 5, 0, false, 'f54f7217-22f4-5db9-bdfd-b486b7c83b19', 'completed', NULL, NULL, '\x5b22636f6d706c65746564222c66616c73652c312c2230356131366239313934363535646562303834633166376136643039383361383139303863636363333963623039373432653039636436643236323364313038222c313739383736313630303030303030303030302c31302c352c302e302c312c302c6e756c6c2c313739383736313630303030303030303030302c226167656e74222c227368613235363a39363939373230363363643762353638303865336261336263376665353938313263353465396434393364623264373933346666343665303136333933646239222c2263686174222c6e756c6c2c2266633639336262322d313939312d356565332d393939342d316532383661643331303137222c305d');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (1, NULL, 171193275269499623, NULL, 2, 46, 0, false, '943af223-d3ac-5906-9ce3-c8c4dbbb60dd', 'completed', '["desk","eu"]', NULL, '\x5b22636f6d706c65746564222c66616c73652c322c2233343464663730313863386338383763656231383165373862316639633036323437373131316162363566313336343563323231666636343262313163623563222c313739383736313630303030303030303030302c31302c352c302e302c312c302c6e756c6c2c313739383736313630303030303030303030302c226772617068222c227368613235363a36353830646662383034633337333661373936373639636139663665643138623537323432303035623933663738303062653835333161656266636235386531222c6e756c6c2c6e756c6c2c6e756c6c2c305d');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (2, NULL, NULL, NULL, 1, 37, 0, true, 'a191e13f-1d49-5794-8312-d78f8988082b', 'suspended', '["desk","eu"]', NULL, '\x5b2273757370656e646564222c66616c73652c312c2263323931343436396134653263306230316134636263333561636562316438336562636237656530663832323364646639363961336331313436323262643765222c313739383736313630303030303030303030302c302c302c302e302c302c312c6e756c6c2c313739383736313630303030303030303030302c226772617068222c227368613235363a36353830646662383034633337333661373936373639636139663665643138623537323432303035623933663738303062653835333161656266636235386531222c6e756c6c2c2239343361663232332d643361632d353930362d396365332d633863346462626236306464222c6e756c6c2c305d');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (6, NULL, NULL, NULL, 1, 3, 0, true, 'b5106e43-9546-5d4b-85f0-290dbfcce4d9', 'budget_exceeded', NULL, NULL, '\x5b226275646765745f6578636565646564222c66616c73652c312c2238396363636435366437396564643062643264633832376165623131626465326431366164396539623033333735383436626361626666353532663037376133222c313739383736313630303030303030303030302c302c302c302e302c302c312c6e756c6c2c313739383736313630303030303030303030302c226167656e74222c227368613235363a39363939373230363363643762353638303865336261336263376665353938313263353465396434393364623264373933346666343665303136333933646239222c2263686174222c6e756c6c2c6e756c6c2c305d');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (7, NULL, 3468195984222279472, 1798848000000000000, 3, 5, 0, true, 'fc329e46-b4dd-5805-8289-2e2fe98e72f2', 'sleeping', NULL, NULL, '\x5b22736c656570696e67222c66616c73652c332c2232393834633430613732393433353461666233333739343034613230613830383262656662656632313934306461343465386334393435653633323864356364222c313739383736313630303030303030303030302c302c302c302e302c302c312c6e756c6c2c313739383736313630303030303030303030302c22666c6f77222c2270617469656e74222c6e756c6c2c6e756c6c2c6e756c6c2c305d');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (8, NULL, NULL, NULL, 1, 4, 0, true, '4c233679-f270-5cb1-b7c2-090894c4be8d', 'suspended', NULL, NULL, '\x5b2273757370656e646564222c66616c73652c312c2265643530653933346330643439623361393230303431343262636639636465346662636639366236613761633535656136383862623737346132303135373363222c313739383736313630303030303030303030302c302c302c302e302c302c312c6e756c6c2c313739383736313630303030303030303030302c22666c6f77222c22706179222c6e756c6c2c6e756c6c2c6e756c6c2c305d');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (9, NULL, 4133770582455572312, NULL, 2, 5, 0, true, 'dc0e0a5b-60fa-5e34-8b49-a451628ae880', 'abandoned', NULL, NULL, '\x5b226162616e646f6e6564222c747275652c322c2264623037366466376339363765323938636235306436623736333635353236346630323661356235666237633831613063656133353437323361643464383464222c313739383736313630303030303030303030302c302c302c302e302c302c302c6e756c6c2c313739383736313630303030303030303030302c22666c6f77222c22706179222c6e756c6c2c6e756c6c2c6e756c6c2c305d');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (10, NULL, NULL, 0, 1, 1, 0, false, 'aea03611-bca5-500c-b421-c70b2ba6468b', 'active', NULL, NULL, '\x5b2272756e6e696e67222c66616c73652c312c2239353739633836616663663063343738656334636231363166336261313730623130303033383635636333386266306561323264376463373166383665653331222c313739383736313630303030303030303030302c302c302c302e302c302c302c6e756c6c2c313739383736313630303030303030303030302c22666c6f77222c22706179222c6e756c6c2c6e756c6c2c6e756c6c2c305d');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (13, 3030087205931501130, NULL, 0, 1, 3, 0, false, '1c21398b-3f52-5145-b96c-f7dbae4eb7b0', 'active', NULL, NULL, '\x5b226177616974696e675f6d6f64656c222c66616c73652c312c2265626638363636633938386364313431633661346136303735396465346233366563303933303431613038373863323435633564333339373135663138653230222c313739383736313630303030303030303030302c302c302c302e302c312c302c6e756c6c2c313739383736313630303030303030303030302c226167656e74222c227368613235363a31376334363930613762613239366261373663613233356236646166636333653261343630623763343736356634656539323238316339373633326137343132222c22636170706564222c6e756c6c2c6e756c6c2c305d');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (11, 3030087205931501130, NULL, 0, 1, 2, 0, false, '82ee69f9-6ad9-5d88-b3bd-62baab006b4f', 'active', NULL, NULL, '\x5b226177616974696e675f746f6f6c222c747275652c312c2233386533663539313038626232303633643163383365623539363663393931313737666663313738663736396638303962633964373562336436313161353665222c313739383736313630303030303030303030302c302c302c302e302c302c302c6e756c6c2c313739383736313630303030303030303030302c22666c6f77222c22706179222c6e756c6c2c6e756c6c2c6e756c6c2c305d');
INSERT INTO salvor.runs OVERRIDING SYSTEM VALUE VALUES (12, 3030087205931501130, NULL, 0, 1, 2, 0, false, 'a69804b2-02b4-5259-9c68-6dc8b3352b0d', 'active', NULL, NULL, '\x5b226177616974696e675f746f6f6c222c747275652c312c2263633165623632343062633532313763623932613838663464366666613134653662633562343331626538393035383735366565623466613434663439646334222c313739383736313630303030303030303030302c302c302c302e302c302c302c6e756c6c2c313739383736313630303030303030303030302c22666c6f77222c22706179222c6e756c6c2c6e756c6c2c6e756c6c2c305d');
INSERT INTO salvor.uptime VALUES (true, '2027-01-02 12:57:12.101324+00');
SELECT pg_catalog.setval('salvor.runs_key_seq', 13, true);
ALTER TABLE ONLY salvor.claims
    ADD CONSTRAINT claims_pkey PRIMARY KEY (key);
ALTER TABLE ONLY salvor.documents
    ADD CONSTRAINT documents_pkey PRIMARY KEY (key);
ALTER TABLE ONLY salvor.drivers
    ADD CONSTRAINT drivers_pkey PRIMARY KEY (id);
ALTER TABLE ONLY salvor.labels
    ADD CONSTRAINT labels_pkey PRIMARY KEY (label, run);
ALTER TABLE ONLY salvor.lingerers
    ADD CONSTRAINT lingerers_pkey PRIMARY KEY (run, driver, epoch);
ALTER TABLE ONLY salvor.mail
    ADD CONSTRAINT mail_pkey PRIMARY KEY (run, place);
ALTER TABLE ONLY salvor.receipts
    ADD CONSTRAINT receipts_pkey PRIMARY KEY (ticket);
ALTER TABLE ONLY salvor.records
    ADD CONSTRAINT records_pkey PRIMARY KEY (run, seq);
ALTER TABLE ONLY salvor.runs
    ADD CONSTRAINT runs_id_key UNIQUE (id);
ALTER TABLE ONLY salvor.runs
    ADD CONSTRAINT runs_pkey PRIMARY KEY (key);
ALTER TABLE ONLY salvor.uptime
    ADD CONSTRAINT uptime_pkey PRIMARY KEY (single);
CREATE INDEX receipts_by_age ON salvor.receipts USING btree (at);
CREATE INDEX runs_by_phase ON salvor.runs USING btree (phase, key);
CREATE INDEX runs_owned ON salvor.runs USING btree (owner) WHERE (owner IS NOT NULL);
CREATE INDEX runs_ready ON salvor.runs USING btree (key) WHERE ((owner IS NULL) AND (due_at <= 0));
CREATE INDEX runs_timed ON salvor.runs USING btree (due_at) WHERE ((owner IS NULL) AND (due_at > 0));
CREATE INDEX runs_waiting ON salvor.runs USING btree (key) WHERE waiting;
CREATE INDEX runs_with_mail ON salvor.runs USING btree (key) WHERE (unread > 0);
