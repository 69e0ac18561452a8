"""The SMART app's routes.

An access token never leaves the server, and a session handle never appears in a URL.
"""

from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import flask
from werkzeug.exceptions import HTTPException
from werkzeug.wrappers import Response

from cds_service import app_link
from cds_service.errors import InvalidRequestError, StoreUnavailableError
from cds_service.logs import current_caller, log
from cds_service.settings import Client
from cds_service.smart import oauth, sessions
from cds_service.smart.page import AppPage
from cds_service.smart.review import ChartReview
from cds_service.smart.sessions import BrowserContext, Launch, Session
from cds_service.web.context import get_current_time, get_service
from cds_service.web.middleware import CONTENT_SECURITY_POLICY
from cds_service.web.pages import render_template

routes = flask.Blueprint("smart", __name__, url_prefix="/smart")


@routes.get("/launch")
def handle_launch() -> Response | str:
    query = flask.request.args
    browser = _get_browser_context()
    issuer = query.get("iss", "")
    if not issuer:
        servers = [url for client in _get_clients() if client.smart.enabled for url in client.fhir_servers]
        return _render_page("start.html", servers=servers)
    client = _resolve_client(issuer.rstrip("/"))
    # The first redirect moves to the callback's host. The second tests whether a cookie persists there.
    step = query.get("step")
    if step is None or (step == "1" and not browser.cookie):
        return _redirect_to_launch(issuer, query.get("launch", ""), "2" if step else "1")
    if not browser.cookie and not browser.is_framed:
        raise oauth.ForbiddenError("Outside the EHR's own window, this app needs cookies to be allowed.")
    state = sessions.generate_handle()
    url, launch = oauth.start_authorization(client, issuer, query.get("launch"), _get_callback_url(), state)
    sessions.save_state(get_service().store, state, browser, launch, get_current_time())
    return flask.redirect(url)


@routes.get("/callback")
def handle_callback() -> str:
    query = flask.request.args
    browser = _get_browser_context()
    store = get_service().store
    state = query.get("state", "")
    launch = sessions.load_state(store, state, browser, Launch, get_current_time(), remove=True)
    if launch is None:
        raise oauth.ForbiddenError("This launch has expired, has been used, or began in another browser.")
    if launch.token_issuer and query.get("iss", launch.token_issuer) != launch.token_issuer:
        raise oauth.ForbiddenError("The answer came from another issuer than the one that was asked.")
    if "error" in query or not query.get("code"):
        raise oauth.ForbiddenError("The EHR did not allow the app to open.")
    client = _resolve_client(launch.server)
    session = oauth.exchange_code(client, launch, query["code"], _get_callback_url(), get_current_time())
    handle = sessions.generate_handle()
    sessions.save_state(store, handle, browser, session, get_current_time())
    return _render_page("onward.html", handle=handle)


@routes.get("/app")
def resume_page() -> str:
    """Handle Back, Forward and Reload: the page's script posts the form saved in the history."""
    return _render_page("onward.html", handle="")


@routes.post("/app")
def show_page() -> str:
    service = get_service()
    form = flask.request.form
    session = _require_session()
    client = _resolve_tenant(_resolve_client(session.server), session)
    is_live = service.options.as_of is None
    review = ChartReview(
        service.dispatcher,
        service.store,
        client,
        session,
        service.get_index_time(),
        get_current_time(),
        is_live=is_live,
    )
    page = AppPage(review, form, get_current_time())
    save_result = page.save_result(form["save"]) if "save" in form else None
    page.record_view()
    return _render_page(
        "page.html",
        page=page,
        handle=form["session"],
        save_result=save_result,
        regimens=page.selected.regimens if page.selected else (),
        **page.build_template_context(),
    )


@routes.post("/close")
def close_session() -> str:
    handle = flask.request.form.get("session", "")
    sessions.load_state(
        get_service().store, handle, _get_browser_context(), Session, get_current_time(), remove=True
    )
    return _render_page(
        "message.html", heading="The app is closed", message="It no longer has access to the chart."
    )


@routes.get("/app.js")
def get_script() -> flask.Response:
    return flask.send_file(Path(oauth.__file__).with_name("app.js"))


@routes.after_request
def _set_content_security_policy(response: flask.Response) -> flask.Response:
    sources = " ".join(["'self'", *(origin.rstrip("/") for origin in _get_frame_ancestors())])
    response.headers["Content-Security-Policy"] = (
        f"{CONTENT_SECURITY_POLICY}; script-src 'self'; frame-ancestors {sources}"
    )
    return response


@routes.errorhandler(Exception)
def _handle_error(error: Exception) -> tuple[str, int]:
    if isinstance(error, InvalidRequestError):
        message = str(error)
        status = error.status
        flask.g.log_fields = {"reason": message}
    elif isinstance(error, HTTPException):
        message = "The browser's request could not be accepted."
        status = error.code or 400
    elif isinstance(error, StoreUnavailableError):
        log.error("the database is unavailable", exc_info=error)
        message = "The service's database is unavailable. Try again in a few minutes."
        status = 503
    else:
        log.error("unexpected error", exc_info=error)
        message = "The service failed, and its log says where."
        status = 500
    return _render_page("message.html", heading="No assessment is shown", message=message), status


def _render_page(template: str, **context: object) -> str:
    """Render an app template with `form_state`, the form fields that reproduce this page.

    The `save` field is excluded, so that going back never saves again.
    """
    request = flask.request
    form_state = None
    with suppress(HTTPException):  # this may be the error page for an unreadable form
        if request.method == "POST":
            form_state = {name: value for name, value in request.form.items() if name != "save"}
    return render_template(f"app/{template}", form_state=form_state, **context)


def _get_frame_ancestors() -> list[str]:
    service = get_service()
    ancestors = [origin for client in _get_clients() for origin in client.smart.frame_ancestors]
    if service.options.open_client:
        ancestors += service.settings.origins
    return ancestors


def _get_clients() -> tuple[Client, ...]:
    service = get_service()
    open_client = service.options.open_client
    return (open_client,) if open_client else service.settings.clients


def _resolve_client(server: str) -> Client:
    client = oauth.find_client(server, _get_clients())
    current_caller.set((client.issuer, client.tenant))
    return client


def _resolve_tenant(client: Client, session: Session) -> Client:
    """Return `client` narrowed to the tenant whose card launched the app.

    A launch names no tenant. If several tenants share a client's settings, only the card identifies one.
    """
    if len(client.tenants) < 2:
        return client
    service = get_service()
    with service.store.begin_transaction() as connection:
        for caller in client.split_by_tenant():
            owner = service.settings.get_owner(caller)
            app_context = session.context
            if app_context and app_link.load_hook_context(
                connection, owner, session.server, session.patient, app_context, get_current_time()
            ):
                current_caller.set((caller.issuer, caller.tenant))
                return caller
    raise oauth.ForbiddenError(
        "Several hospitals share this set-up, so the app opens only from a recent card."
    )


def _require_session() -> Session:
    session = sessions.load_state(
        get_service().store,
        flask.request.form.get("session", ""),
        _get_browser_context(),
        Session,
        get_current_time(),
    )
    if session is None:
        raise oauth.ForbiddenError("This session has ended.")
    return session


def _get_callback_url() -> str:
    return get_service().settings.build_url("/smart/callback")


def _is_https() -> bool:
    return get_service().settings.public_url.startswith("https:")


def _get_cookie_name() -> str:
    return "__Host-immune-cds" if _is_https() else "immune-cds"


def _get_browser_context() -> BrowserContext:
    request = flask.request
    # A session without a cookie is not bound to a browser, so it is allowed only if framing is configured.
    is_framed = request.headers.get("Sec-Fetch-Dest") in ("iframe", "frame") and bool(_get_frame_ancestors())
    return BrowserContext(request.cookies.get(_get_cookie_name(), ""), is_framed)


def _redirect_to_launch(issuer: str, launch: str, step: str) -> Response:
    """Redirect to the next `step` of the launch, setting the cookie if the browser has none."""
    query = urlencode({"iss": issuer, **({"launch": launch} if launch else {}), "step": step})
    response = flask.redirect(get_service().settings.build_url(f"/smart/launch?{query}"))
    if not _get_browser_context().cookie:
        # Browsers that block third-party cookies may still keep a partitioned one, which needs HTTPS.
        response.set_cookie(
            _get_cookie_name(),
            sessions.generate_handle(),
            httponly=True,
            secure=_is_https(),
            partitioned=_is_https(),
            samesite="None" if _is_https() else "Lax",
        )
    return response
